"""The scripts in examples/python, on a tiny model and 2 ranks."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from tiny_llama import llama, saved_by_first_rank, tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples/python"


@pytest.mark.parametrize("name", ["trainer", "sft_trainer", "dpo_trainer", "lightning"])
def test_an_example_saves_a_trained_model_that_transformers_loads(name, folder, monkeypatch):
    words = tokenizer()
    words.chat_template = "{% for turn in messages %}w1 w2 {{ turn.content }} <eos> {% endfor %}"
    saved_by_first_rank(words, folder / "base")
    base = saved_by_first_rank(llama(), folder / "base")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setattr(sys, "argv", ["example", str(base), str(folder / "out")])
    runpy.run_path(str(EXAMPLES / f"with_{name}.py"))
    dist.barrier()
    ids = torch.tensor([[3, 4, 1]])
    trained = hf.AutoModelForCausalLM.from_pretrained(folder / "out")
    assert 1e-5 < (trained(ids).logits - llama()(ids).logits).abs().max() < 1
