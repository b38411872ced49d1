"""Today's code goes on from the folder of a coordinator that was killed between checkpoints."""

import shutil

import pytest

from files import column
from processes import warnings_in
from reference import TOLERANCE
from released import FIXTURES, MODEL, ROWS, pinned
from stars import Star

STAR = FIXTURES / "star-v1"
JOB = {"model": MODEL, "lr": 0.01, "decay_steps": 8, "save_every": 3, "grad_wire": "fp8"}
SITES = {"a": {"data": ROWS, "batch": 2}, "b": {"data": ROWS, "batch": 3, "no_shuffle": True}}


def test_a_checkpoint_and_its_journal_resume(tmp_path, star_keys):
    star = Star(tmp_path, star_keys, JOB, SITES)
    shutil.copytree(STAR / "out", star.out)
    output = star.finish(steps=8)["coordinator"]
    assert "Resuming from step 5" in output
    assert not warnings_in(output)
    # The first of these is from the stored state alone, and the rest have a lossy wire's updates.
    assert column(star.out, "loss")[5] == pytest.approx(pinned(STAR)["loss"][5], abs=TOLERANCE)
    assert column(star.out, "loss") == pytest.approx(pinned(STAR)["loss"], abs=50 * TOLERANCE)
    assert column(star.out, "tokens") == pinned(STAR)["tokens"]
