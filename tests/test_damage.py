"""Damaged checkpoints, full disks and runs that diverge."""

import random
import re
import shutil

import pytest

from files import (
    assert_identical_runs,
    checkpoint,
    column,
    contents,
    flip,
    read_metrics,
    saved_steps,
    small_job,
    write_rows,
)
from processes import only_error, run_ranks, train, train_command, warnings_in
from reference import EMBEDDING, read_weights, write_model, write_weights

EARLIER, LAST = 3, 6
DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "missing": lambda path: path.unlink(),
    "changed": lambda path: flip(path, -9),
}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A finished run with two checkpoints. With SGD, an export reads every byte of one."""
    folder = tmp_path_factory.mktemp("origin")
    job = small_job(folder) | {"steps": LAST, "save_every": EARLIER, "optimizer": "sgd"}
    train(**job, out=folder / "out")
    return job, folder / "out"


@pytest.fixture
def saved_job(origin, out):
    job, saved = origin
    shutil.copytree(saved, out, ignore=shutil.ignore_patterns("model"))
    return job | {"out": out}


@pytest.mark.parametrize("name", ["rank-0.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_resume_names_the_file_and_takes_the_last_whole_checkpoint(
    damage, name, origin, saved_job, out
):
    damaged = checkpoint(out, LAST) / name
    DAMAGE[damage](damaged)
    output = train(**saved_job)
    [warning] = warnings_in(output)
    assert str(damaged) in warning
    assert f"Resuming from step {EARLIER}." in output
    assert_identical_runs(out, origin[1])
    assert contents(out / "checkpoints") == contents(origin[1] / "checkpoints")


def test_a_run_does_not_start_afresh_over_damaged_checkpoints(saved_job, out):
    for step in (EARLIER, LAST):
        flip(checkpoint(out, step) / "config.json", 0)
    before = contents(out)
    message = only_error(train(**saved_job, status=2))
    assert f"{checkpoint(out, LAST) / 'config.json'} is damaged" in message
    assert contents(out) == before


def test_each_of_100_flipped_bytes_is_caught(saved_job, out, call, tmp_path):
    folder, target = checkpoint(out, LAST), tmp_path / "exported"
    generator = random.Random(0)
    for name in ["rank-0.safetensors"] * 60 + ["manifest.json"] * 40:
        path = folder / name
        offset, mask = generator.randrange(path.stat().st_size), 1 << generator.randrange(8)
        flip(path, offset, mask)
        assert f"{path} is damaged" in only_error(call("export", folder, "--out", target, status=2))
        assert not target.exists()
        flip(path, offset, mask)
    call("export", folder, "--out", target)


def test_a_write_that_fails_on_one_rank_loses_nothing(saved_job, out):
    before = contents(out / "checkpoints")
    command = train_command(**saved_job | {"steps": 12, "zero": 3})
    message = only_error(run_ranks([command, ["prlimit", "--fsize=8192", *command]], status=1))
    assert "step 9 was not saved" in message
    path = checkpoint(out, 9) / "rank-1.safetensors"
    assert f"rank 1: cannot write {path}: File too large" in message
    assert contents(out / "checkpoints") == before

    assert f"Resuming from step {LAST}." in run_ranks([command, command])
    assert saved_steps(out) == [9, 12]
    assert column(out, "step") == list(range(1, 13))


def test_a_diverging_run_names_rank_and_parameter_and_exports_nothing(job, out):
    output = train(**job | {"lr": 1e15}, optimizer="sgd", steps=100, nproc=2, status=1)
    message = only_error(output)
    assert re.search(r"not finite in the last 10 steps.*ranks? 0[^:]*: \S+\.weight", message)
    assert "is skipped: its gradient is not finite" in warnings_in(output)[0]
    assert not (out / "model").exists()
    assert saved_steps(out) == []


def test_a_save_that_falls_on_a_skipped_step_follows_the_next(job, out):
    weights = read_weights(write_model(job["model"], rms_norm_eps=1e-60))
    weights[EMBEDDING][0] = 0  # so that its norm divides 0 by 0
    write_weights(job["model"], weights)
    write_rows(job["data"], [{"input_ids": [first, 2, 3]} for first in (1, 0, 1, 1, 1)])
    job |= {"batch": 1, "weight_decay": 0, "no_shuffle": True}
    train(**job, steps=5, save_every=2, keep_checkpoints=9)
    assert [line["step"] for line in read_metrics(out) if "skipped" in line] == [2]
    assert saved_steps(out) == [3, 4, 5]


def test_weights_that_the_last_step_makes_infinite_are_neither_saved_nor_exported(job, out):
    # Decay makes the row of an unused token overflow, and no gradient shows it.
    weights = read_weights(write_model(job["model"]))
    weights[EMBEDDING][0] = 1e38
    write_weights(job["model"], weights)
    write_rows(job["data"], [{"input_ids": [1, 2, 3]}])
    output = train(**job | {"weight_decay": 1e4}, steps=1, status=1)
    assert f"the weight of {EMBEDDING} is not finite" in only_error(output)
    assert not (out / "model").exists()
    assert list(out.glob("checkpoints/*")) == []
