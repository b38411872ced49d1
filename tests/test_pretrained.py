"""A real model from the hub."""

from pathlib import Path

import huggingface_hub
import pytest
from transformers import AutoTokenizer

from files import column
from processes import train
from reference import TOLERANCE, load_model, mean_loss

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXT = Path(__file__).parents[2] / "shared/data/shakespeare.txt"
STEPS, BATCH, LENGTH = 3, 2, 32


def test_smollm2_fine_tunes_on_two_ranks(out):
    if not TEXT.exists():
        pytest.skip(f"{TEXT} is absent")
    try:
        folder = huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"the hub does not serve {NAME}: {error}")

    size = {"steps": STEPS, "batch": BATCH, "seq_len": LENGTH}
    train(model=NAME, data=TEXT, out=out, nproc=2, grad_wire="fp8", no_shuffle=True, **size)

    def first_batch_loss(folder):
        text = TEXT.read_text()[:5000]
        ids = AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False).input_ids
        # A window's last target is the first input of the next.
        rows = [{"input_ids": ids[row * LENGTH :][: LENGTH + 1]} for row in range(BATCH)]
        return mean_loss(load_model(folder), rows).item()

    before = first_batch_loss(folder)
    assert column(out, "loss")[0] == pytest.approx(before, abs=TOLERANCE)
    assert column(out, "tokens") == [BATCH * LENGTH] * STEPS
    assert first_batch_loss(out / "model") < before - 0.1
