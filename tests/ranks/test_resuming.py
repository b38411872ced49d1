"""On 3 ranks, the trainers go on from what test_trainers.py and test_lightning.py saved on 2."""

import pytest
import torch
from trainers import (
    SAVED_STEP,
    TRAINERS,
    Module,
    lightning_trainer,
    loader,
    saved_weights,
    training_loader,
)

import farspan
from farspan.lightning import FarspanStrategy


@pytest.mark.parametrize(
    ("name", "saved_by"), [*((name, "ours") for name in TRAINERS), ("Trainer", "ddp")]
)
def test_a_trainer_resumes(name, saved_by, folder):
    earlier = folder.with_name(f"test_a_trainer_matches_ddp_and_saves_a_model_that_loads[{name}]")
    trainer = farspan.shard_trainer(TRAINERS[name](folder))
    trainer.train(str(earlier / saved_by / f"checkpoint-{SAVED_STEP}"))
    trainer.save_model()
    expected = saved_weights(earlier / "ddp")
    torch.testing.assert_close(saved_weights(folder), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("saved_by", "zero"), [("ours", 3), ("ddp", 1), ("ours", None)])
def test_lightning_resumes(saved_by, zero, folder):
    earlier = folder.with_name("test_lightning_matches_ddp_and_saves_a_model_that_loads[3]")
    trainer = lightning_trainer(folder, "ddp" if zero is None else FarspanStrategy(zero))
    trainer.fit(
        Module(),
        training_loader(),
        loader(7),
        ckpt_path=earlier / saved_by / f"step={SAVED_STEP}.ckpt",
    )
    trainer.save_checkpoint(folder / "last.ckpt")
    weights, expected = (
        torch.load(f / "last.ckpt")["state_dict"] for f in (folder, earlier / "ddp")
    )
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)
