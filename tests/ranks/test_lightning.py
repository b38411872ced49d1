"""FarspanStrategy against Lightning's DDP, on 2 ranks."""

import pytest
import torch
import transformers as hf
from lightning.pytorch.callbacks import StochasticWeightAveraging
from tiny_llama import llama, saved_by_first_rank
from trainers import STEPS, Module, lightning_trainer, loader, training_loader

import farspan
from farspan.lightning import FarspanStrategy


def fit(out, strategy, module=None, **options):
    """Returns the module, and its figures and last checkpoint."""
    module = module or Module()
    trainer = lightning_trainer(out, strategy, **options)
    trainer.fit(module, training_loader(), loader(7))
    trainer.save_checkpoint(out / "last.ckpt")
    saved = torch.load(out / "last.ckpt")
    assert saved["global_step"] == STEPS
    return module, {
        "losses": module.losses,
        "held out": trainer.validate(module, loader(7), verbose=False),
        "weights": saved["state_dict"],
        "optimizer": saved["optimizer_states"][0]["state"],
    }


def assert_matches_ddp(folder, strategy, kind=Module, tolerance=1e-4, **options):
    _, expected = fit(folder / "ddp", "ddp", kind(), **options)
    module, result = fit(folder / "ours", strategy, kind(), **options)
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=0)
    return module


def test_lightning_matches_ddp_and_saves_a_model_that_loads(zero, folder):
    """test_resuming.py goes on from these checkpoints."""
    module = assert_matches_ddp(folder, FarspanStrategy(zero))
    weights = farspan.full_state_dict(module.model)
    loaded = Module.load_from_checkpoint(folder / "ours/last.ckpt").model
    loaded = hf.AutoModelForCausalLM.from_pretrained(saved_by_first_rank(loaded, folder / "model"))
    torch.testing.assert_close(dict(loaded.state_dict()), weights, atol=0, rtol=0)
    assert not weights["lm_head.weight"].allclose(llama().lm_head.weight, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"gradient_clip_algorithm": "value"}, {"precision": "bf16-mixed"}], ids=str
)
def test_a_variant_matches_ddp(options, folder):
    tolerance = 1e-3 if "precision" in options else 1e-4
    assert_matches_ddp(folder, FarspanStrategy(), tolerance=tolerance, **options)


def test_a_bf16_model_keeps_fp32_master_weights_beside_its_optimizer(folder):
    fit(folder, FarspanStrategy(), precision="bf16-true")
    saved = torch.load(folder / "last.ckpt")
    masters = saved["optimizer_states"][0]["farspan_master_weights"].values()
    assert any(not master.equal(master.bfloat16().float()) for master in masters)
    torch.testing.assert_close([m.bfloat16() for m in masters], list(saved["state_dict"].values()))


def test_a_checkpoint_may_fall_between_micro_batches(folder):
    def fit_and_load(out, strategy):
        fit(out, strategy, val_check_interval=3)  # it saves after each validation
        return torch.load(out / "step=1.ckpt")["state_dict"], torch.load(out / "last.ckpt")[
            "state_dict"
        ]

    expected = fit_and_load(folder / "ddp", "ddp")
    torch.testing.assert_close(fit_and_load(folder / "ours", FarspanStrategy()), expected)


def test_weight_averaging_is_refused_at_the_start(folder):
    trainer = lightning_trainer(
        folder, FarspanStrategy(), callbacks=[StochasticWeightAveraging(0.1)]
    )
    with pytest.raises(ValueError, match="StochasticWeightAveraging averages whole weights"):
        trainer.fit(Module(), training_loader())


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def forward(self, ids):
        return self.loss_of(ids)

    def training_step(self, ids):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self(ids))
        self.clip_gradients(optimizer, 0.05)
        optimizer.step()


def test_manual_optimization_matches_ddp(folder):
    options = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    assert_matches_ddp(folder, FarspanStrategy(), Manual, **options)


class Deferred(Module):
    def __init__(self):
        super().__init__()
        self.model = None

    def configure_model(self):
        if self.model is None:
            self.model = llama(use_cache=False)
            assert self.model.device.type == "meta"


def test_a_model_from_the_meta_device_trains_and_resumes(folder):
    base = saved_by_first_rank(llama(), folder / "base")
    _, expected = fit(folder / "ddp", "ddp")
    _, result = fit(folder / "ours", FarspanStrategy(init=base), Deferred())
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)
    module = Deferred()
    trainer = lightning_trainer(folder / "again", FarspanStrategy(init=base))
    trainer.fit(module, training_loader(), loader(7), ckpt_path=folder / "ours/step=2.ckpt")
    torch.testing.assert_close(farspan.full_state_dict(module), dict(result["weights"]))


def test_prediction_needs_equally_many_batches(folder):
    trainer, module = lightning_trainer(folder, FarspanStrategy()), Module()
    expected = lightning_trainer(folder, "ddp").predict(Module(), loader(12))
    torch.testing.assert_close(trainer.predict(module, loader(12)), expected)
    with pytest.raises(ValueError, match=r"have \[\[2\], \[1\]\] batches to predict"):
        trainer.predict(module, loader(7))


def test_shard_alone_names_the_strategy(folder):
    module = Module()
    farspan.shard(module.model)
    with pytest.raises(ValueError, match=r"strategy=farspan\.lightning\.FarspanStrategy"):
        lightning_trainer(folder, "ddp").fit(module, training_loader())
    with pytest.raises(ValueError, match="temperature is outside the part"):
        lightning_trainer(folder, FarspanStrategy()).fit(module, training_loader())
