"""farspan.shard on a model on the meta device, on 2 ranks."""

import json
import shutil

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from plain import HIDDEN_SIZE, Blocks, noise, sgd
from safetensors.torch import load_file, save_file
from tiny_llama import SIZES, llama, saved_by_first_rank
from torch import nn

import farspan

IDS = torch.tensor([[5, 6, 7, 8]])
CONFIGS = {
    "Llama": hf.LlamaConfig(**SIZES),
    "tied": hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "Mixtral": hf.MixtralConfig(**SIZES, num_key_value_heads=1, num_local_experts=11),
    "GPT-2": hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2),
    "Gemma 3": hf.Gemma3TextConfig(**SIZES, head_dim=8, num_key_value_heads=1),
}


def on_meta(make, *arguments, **options):
    with torch.device("meta"):
        return make(*arguments, **options)


def assert_same_model(model, plain):
    torch.testing.assert_close(
        farspan.full_state_dict(model), dict(plain.state_dict()), atol=0, rtol=0
    )
    torch.testing.assert_close(model.eval()(IDS).logits, plain.eval()(IDS).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_folder_gives_what_from_pretrained_does(name, dtype, folder):
    kind = hf.AutoModelForCausalLM
    saved_by_first_rank(kind.from_config(CONFIGS[name]), folder, max_shard_size="4KB")
    model = on_meta(kind.from_config, hf.AutoConfig.from_pretrained(folder), dtype=dtype)
    assert_same_model(farspan.shard(model, init=folder), kind.from_pretrained(folder, dtype=dtype))


def test_every_zero_stage_reads_a_folder(zero, folder):
    model = on_meta(llama)
    model.model.layers[0].requires_grad_(False)
    farspan.shard(model, zero, init=str(saved_by_first_rank(llama(), folder)))
    assert_same_model(model, llama())


def test_a_new_head_is_initialized_and_named(folder):
    model = on_meta(hf.LlamaForSequenceClassification, llama().config)
    with pytest.warns(UserWarning, match="the weights") as warned:
        farspan.shard(model, init=saved_by_first_rank(llama(), folder))
    assert "score.weight, which start anew" in str(warned[0].message)
    assert "lm_head.weight, which go unused" in str(warned[1].message)
    weights = farspan.full_state_dict(model)
    assert 0.01 < weights["score.weight"].std() < 0.03
    assert weights["model.embed_tokens.weight"].equal(llama().model.embed_tokens.weight)


def test_a_weight_that_the_model_computes_need_not_be_stored(folder):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 50}
    config = hf.MarianConfig(**sizes, pad_token_id=0, decoder_start_token_id=0)
    saved_by_first_rank(hf.MarianMTModel(config), folder)
    weights = farspan.full_state_dict(farspan.shard(on_meta(hf.MarianMTModel, config), init=folder))
    torch.testing.assert_close(weights, dict(hf.MarianMTModel.from_pretrained(folder).state_dict()))


def test_a_folder_fills_one_model_inside_another(folder):
    def make(second):
        return nn.ModuleDict({"first": llama(), "second": second()})

    saved_by_first_rank(llama(), folder)
    with pytest.raises(ValueError, match="second is a second on the meta device"):
        farspan.shard(on_meta(make, llama), init=folder)
    with pytest.warns(UserWarning, match=r"second\.weight, second\.bias, which start anew"):
        model = farspan.shard(on_meta(make, lambda: nn.LayerNorm(4)), init=folder)
    assert farspan.full_state_dict(model)["second.weight"].equal(torch.ones(4))
    assert_same_model(model["first"], llama())


def test_lora_starts_from_the_folder(folder):
    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"])
    model = peft.get_peft_model(on_meta(llama), config)
    farspan.shard(model, init=saved_by_first_rank(llama(), folder))
    torch.testing.assert_close(model(IDS).logits, llama()(IDS).logits)
    model(IDS, labels=IDS).loss.backward()
    sgd(model).step()
    weights = farspan.full_state_dict(model)
    assert all(values.any() for name, values in weights.items() if "lora_" in name)


def normed_blocks():
    model = Blocks()
    model.blocks.append(nn.BatchNorm1d(HIDDEN_SIZE))
    return model


def reset(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    if isinstance(module, Blocks):  # after its parts, as in Module.apply
        module.head.weight.fill_(3)


def test_an_initializer_gives_the_same_model_on_any_number_of_ranks(zero):
    own_groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    alone = farspan.shard(on_meta(normed_blocks), init=reset, group=own_groups[dist.get_rank()])
    expected = farspan.full_state_dict(alone)
    torch.manual_seed(dist.get_rank())  # the first rank's counts
    model = on_meta(normed_blocks)
    optimizer = sgd(model)
    weights = farspan.full_state_dict(farspan.shard(model, zero, init=reset))
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)
    assert weights["head.weight"].eq(3).all()
    assert weights["blocks.3.running_var"].eq(1).all()
    assert not weights["blocks.0.0.weight"].equal(weights["blocks.1.0.weight"])
    model(noise(0)).backward()
    optimizer.step()
    assert not farspan.full_state_dict(model)["head.weight"].eq(3).any()


def test_an_initializer_sees_one_weight_at_a_time():
    model, most = on_meta(normed_blocks), []

    def count_and_reset(module):
        most.append(sum(not t.is_meta for t in (*model.parameters(), *model.buffers())))
        reset(module)

    farspan.shard(model, init=count_and_reset)
    assert max(most) == 1


def test_any_module_reads_its_state_dict_from_a_folder(folder):
    plain = normed_blocks()
    plain(noise(0))
    if dist.get_rank() == 0:
        folder.mkdir()
        save_file(plain.state_dict(), folder / "model.safetensors")
    dist.barrier()
    model = farspan.shard(on_meta(normed_blocks), init=folder)
    torch.testing.assert_close(farspan.full_state_dict(model), dict(plain.state_dict()))


def test_a_model_without_a_source_for_every_value_is_refused():
    with pytest.raises(ValueError, match="is on the meta device; pass init="):
        farspan.shard(on_meta(Blocks))
    with pytest.raises(ValueError, match="this one has its weights"):
        farspan.shard(Blocks(), init=reset)
    with pytest.raises(ValueError, match=r"leaves blocks\.0\.0\.weight without values"):
        farspan.shard(on_meta(Blocks), init=lambda module: None)
    with pytest.raises(ValueError, match=r"rank 1: .*leaves blocks\.0\.0\.weight without values"):
        farspan.shard(on_meta(Blocks), init=reset if dist.get_rank() == 0 else lambda module: None)


def rewrite(change):
    def damage(folder):
        path = folder / "model.safetensors"
        save_file(change({name: one.clone() for name, one in load_file(path).items()}), path)

    return damage


def with_index(text):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(text)

    return damage


NORM = "model.norm.weight"
DAMAGE = {
    "is not a folder with model": lambda folder: (folder / "model.safetensors").unlink(),
    "cannot read .*model.safetensors": lambda f: (f / "model.safetensors").write_text("version 1"),
    "cannot read .*absent": with_index(json.dumps({"weight_map": {NORM: "absent"}})),
    "is not JSON with a weight_map": with_index("[]"),
    "lacks the model's model.norm": rewrite(lambda w: {n: w[n] for n in w.keys() - {NORM}}),
    r"the shape \[3\], but the model has \[16\]": rewrite(lambda w: w | {NORM: torch.ones(3)}),
    "as torch.int8": rewrite(lambda w: w | {NORM: w[NORM].to(torch.int8)}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_folder_that_does_not_fit_on_one_rank_is_refused_on_all(message, folder, tmp_path):
    own = saved_by_first_rank(llama(), folder)
    if dist.get_rank() == 1:
        DAMAGE[message](own := shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(ValueError, match=f"rank 1: .*{message}"):
        farspan.shard(on_meta(llama), init=own)
