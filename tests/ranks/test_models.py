"""Unmodified models that the trainer does not know, on 2 ranks."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from plain import assert_trains_as_plain, noise, sgd
from tiny_llama import SIZES
from torch import nn

import farspan

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def t5():
    sizes = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 2,
        "num_heads": 2,
        "vocab_size": 50,
    }
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )


def llama_with_peft(reentrant):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True, use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )


def mixtral():
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2, "output_router_logits": True}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, **experts, num_key_value_heads=1))


def on_tokens(model, rank, step):
    ids = (10 * noise(rank, step, shape=(1, 5))).long().abs() % 49 + 1
    model(input_ids=ids, labels=ids).loss.backward()


def on_images(model, rank, step):
    model(
        pixel_values=noise(rank, step, shape=(2, 3, 8, 8)), labels=torch.tensor([0, 1])
    ).loss.backward()


MODELS = {
    "BERT": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, **NO_DROPOUT)), on_tokens),
    "T5": (t5, on_tokens),
    "ViT": (
        lambda: hf.ViTForImageClassification(
            hf.ViTConfig(**SIZES, **NO_DROPOUT, image_size=8, patch_size=4)
        ),
        on_images,
    ),
    "Mixtral": (mixtral, on_tokens),
    "peft": (lambda: llama_with_peft(False), on_tokens),
    "peft, reentrant": (lambda: llama_with_peft(True), on_tokens),
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_models_train_as_in_one_process(name, zero):
    make, work = MODELS[name]
    assert_trains_as_plain(make().train(), work, zero=zero, clip=0.01)


def test_generation_calls_the_parts_of_a_sharded_model():
    plain = t5().eval()
    options = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 6, "do_sample": False}
    assert farspan.shard(copy.deepcopy(plain)).generate(**options).equal(plain.generate(**options))


def test_batch_norm_matches_ddp(zero):
    def stage(channels):
        return nn.Sequential(
            nn.Conv2d(channels, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        )

    start = nn.Sequential(stage(3), stage(4), nn.Flatten(), nn.Linear(4 * 8 * 8, 2))
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(start))
    model = farspan.shard(start, zero)
    outputs = []
    for one in (ddp, model):
        for step in range(3):
            one(noise(dist.get_rank(), step, shape=(2, 3, 8, 8))).square().mean().div(50).backward()
            sgd(one).step()
            one.zero_grad()
        with torch.no_grad():
            outputs.append(one.eval()(noise(9, shape=(2, 3, 8, 8))))
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(farspan.full_state_dict(model), dict(ddp.module.state_dict()))
