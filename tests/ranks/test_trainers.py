"""farspan.shard_trainer against the same trainers on DDP, on 2 ranks."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from tiny_llama import SIZES, llama, saved_by_first_rank
from trainers import (
    CLIP,
    SAVED_STEP,
    STEPS,
    TRAINERS,
    dpo_trainer,
    lora,
    plain_trainer,
    saved_weights,
    sft_trainer,
)

import farspan

FIGURES = ("loss", "grad_norm", "learning_rate", "eval_loss", "total_flos")


def finish(trainer, **options):
    """Returns the logged figures and the saved weights."""
    trainer.train(**options)
    trainer.save_model()
    history = trainer.state.log_history
    figures = {name: [line[name] for line in history if name in line] for name in FIGURES}
    return figures, saved_weights(trainer.args.output_dir)


def assert_matches_ddp(make, folder, tolerance=1e-4, **sharding):
    expected, expected_weights = finish(make(folder / "ddp"))
    trainer = farspan.shard_trainer(make(folder / "ours"), **sharding)
    figures, weights = finish(trainer)
    assert len(figures["loss"]) == STEPS
    torch.testing.assert_close(figures, expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(weights, expected_weights, atol=tolerance, rtol=0)
    return trainer


def count_values(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_matches_ddp_and_saves_a_model_that_loads(name, folder):
    """test_resuming.py goes on from these checkpoints."""
    trainer = assert_matches_ddp(TRAINERS[name], folder)
    assert min(line.get("grad_norm", 1) for line in trainer.state.log_history) > CLIP
    if "peft" in name:
        loaded = peft.PeftModel.from_pretrained(llama(), folder / "ours")
    else:
        loaded = hf.AutoModelForCausalLM.from_pretrained(folder / "ours")
    ids = torch.tensor([[5, 6, 7]])
    with torch.no_grad():
        logits = loaded(ids).logits
        torch.testing.assert_close(logits, trainer.model.eval()(ids).logits)
        assert (logits - llama()(ids).logits).abs().max() > 1e-3
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        assert count_values(model) < 0.9 * count_values(loaded)


@pytest.mark.parametrize("zero", [0, 1, 2])
def test_the_other_zero_stages_match_ddp(zero, folder):
    assert_matches_ddp(dpo_trainer, folder, zero=zero)


class Subclass(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss

    def save_model(self, output_dir=None, _internal_call=False):
        if self.is_world_process_zero():
            self.model.save_pretrained(output_dir or self.args.output_dir)


def with_own_optimizer(out):
    model = llama()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.1)
    return plain_trainer(out, model, given={"optimizers": (optimizer, None)})


VARIANTS = {
    "a subclass": lambda out: plain_trainer(out, kind=Subclass),
    "tied weights": lambda out: plain_trainer(out, llama(tie_word_embeddings=True)),
    "reentrant checkpointing": lambda out: plain_trainer(
        out, gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True}
    ),
    "no clipping": lambda out: plain_trainer(out, max_grad_norm=0),
    "an optimizer that has state": with_own_optimizer,
    "model_init": lambda out: plain_trainer(
        out, given={"model": None, "model_init": lambda _trial: llama()}
    ),
    "prompt tuning": lambda out: plain_trainer(
        out,
        peft.get_peft_model(
            llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        ),
    ),
    "torch_compile": lambda out: plain_trainer(out, torch_compile_backend="eager"),
    "a synchronized reference": lambda out: dpo_trainer(
        out, sync_ref_model=True, ref_model_sync_steps=1
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_matches_ddp(name, folder):
    assert_matches_ddp(VARIANTS[name], folder)


def test_bf16_matches_ddp(folder):
    """An error of 1e-7 can turn a rounding to bf16, which moves a value by 0.4% of itself."""
    assert_matches_ddp(lambda out: sft_trainer(out, bf16=True), folder, tolerance=1e-3)


@pytest.mark.parametrize("with_peft", [False, True])
def test_the_best_model_is_loaded_at_the_end(with_peft, folder):
    options = {"load_best_model_at_end": True, "peft_config": lora() if with_peft else None}
    trainer = sft_trainer(folder, metric_for_best_model="age", **options)
    evaluate = farspan.shard_trainer(trainer).evaluate
    trainer.evaluate = lambda **given: evaluate(**given) | {"eval_age": -trainer.state.global_step}
    _, weights = finish(trainer)
    torch.testing.assert_close(weights, saved_weights(folder / f"checkpoint-{SAVED_STEP}"))


def test_a_bf16_model_resumes_with_its_master_weights(folder):
    def make(out):
        return farspan.shard_trainer(plain_trainer(out, llama().bfloat16()))

    _, expected = finish(make(folder))
    checkpoint = str(folder / f"checkpoint-{SAVED_STEP}")
    _, weights = finish(make(folder / "again"), resume_from_checkpoint=checkpoint)
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)
    assert hf.AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16


def test_weights_that_are_renamed_on_disk_are_resumed(folder):
    def make(out):
        torch.manual_seed(0)
        config = hf.MixtralConfig(**SIZES, num_key_value_heads=1, num_local_experts=3)
        return farspan.shard_trainer(plain_trainer(out, hf.MixtralForCausalLM(config)))

    _, expected = finish(make(folder))
    checkpoint = str(folder / f"checkpoint-{SAVED_STEP}")
    _, weights = finish(make(folder / "again"), resume_from_checkpoint=checkpoint)
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def test_a_logger_may_save_the_model_with_a_trainer_of_its_own(folder):
    class Uploader(hf.TrainerCallback):
        _log_model = True  # as W&B's and DVCLive's callbacks have it

        def on_train_end(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                hf.Trainer(model, args, eval_dataset=[]).save_model(folder / "uploaded")

    trainer = plain_trainer(folder, given={"callbacks": [Uploader()]})
    _, weights = finish(farspan.shard_trainer(trainer))
    torch.testing.assert_close(saved_weights(folder / "uploaded"), weights, atol=0, rtol=0)


def test_a_model_from_the_meta_device_trains_as_a_loaded_one(folder):
    base = saved_by_first_rank(llama(), folder / "base")
    with torch.device("meta"):
        model = llama()
    trainer = sft_trainer(folder / "ours", farspan.shard(model, init=base))
    expected = finish(sft_trainer(folder / "ddp"))
    torch.testing.assert_close(finish(farspan.shard_trainer(trainer)), expected, atol=1e-4, rtol=0)


def test_8_bit_wires_stay_close(folder):
    expected, _ = finish(sft_trainer(folder / "ddp"))
    figures, _ = finish(farspan.shard_trainer(sft_trainer(folder / "ours"), wire="8bit"))
    assert figures["loss"] != expected["loss"]
    assert figures["loss"] == pytest.approx(expected["loss"], rel=0.01)


def test_a_logger_gets_the_figures(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    figures, _ = finish(farspan.shard_trainer(plain_trainer(folder, report_to="tensorboard")))
    if dist.get_rank() == 0:
        (run,) = (folder / "runs").iterdir()
        logged = EventAccumulator(str(run)).Reload().Scalars("train/loss")
        assert [event.value for event in logged] == pytest.approx(figures["loss"])


def test_generation_may_end_sooner_on_one_rank(folder):
    model = farspan.shard_trainer(plain_trainer(folder)).model
    options = {"max_new_tokens": 2 + 3 * dist.get_rank(), "do_sample": False}
    ids = torch.tensor([[5, 6]])
    assert model.generate(ids, **options).equal(llama().generate(ids, **options))


@pytest.mark.parametrize("make", [plain_trainer, sft_trainer])
def test_shard_alone_names_the_integration(make, folder):
    trainer = make(folder, farspan.shard(llama()))
    with pytest.raises(ValueError, match=r"call farspan\.shard_trainer\(trainer\)"):
        trainer.train()


def test_what_cannot_work_is_refused_before_training(folder, tmp_path, monkeypatch):
    with pytest.raises(TypeError, match=r"takes a transformers\.Trainer"):
        farspan.shard_trainer(llama())
    with pytest.raises(ValueError, match="auto_find_batch_size: the ranks would"):
        farspan.shard_trainer(plain_trainer(folder, auto_find_batch_size=True))
    with pytest.raises(ValueError, match="shard_trainer already"):
        farspan.shard_trainer(farspan.shard_trainer(plain_trainer(folder)))
    with pytest.raises(ValueError, match="Adafactor of transformers needs whole weights"):
        farspan.shard_trainer(plain_trainer(folder, optim="adafactor")).train()
    with pytest.raises(ValueError, match="with zero=2 and wire='exact'; give the same"):
        farspan.shard_trainer(plain_trainer(folder, farspan.shard(llama(), 2)))
    with pytest.raises(ValueError, match="sync_ref_model needs both"):
        farspan.shard_trainer(dpo_trainer(folder, sync_ref_model=True), zero=1)
    with pytest.raises(ValueError, match=r"rank 1: .*or set save_on_each_node=True"):
        farspan.shard_trainer(plain_trainer(tmp_path, load_best_model_at_end=True))
    own_group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    with pytest.raises(ValueError, match="sharded over 1 of the 2 ranks"):
        farspan.shard_trainer(plain_trainer(folder, farspan.shard(llama(), group=own_group)))
    monkeypatch.delattr(hf.Trainer, "_load_best_model")
    with pytest.raises(ImportError, match=r"needs Trainer\._load_best_model, which transformers 5"):
        farspan.shard_trainer(plain_trainer(folder))
