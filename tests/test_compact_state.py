"""`--state 8bit` as users meet it. tests/engine/storage_test.cpp has its arithmetic and layouts."""

import json
import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import forked
from families.tiny import ROWS, write_tiny_model
from files import (
    ENDLESS,
    assert_identical_runs,
    checkpoint,
    column,
    flip,
    small_job,
    steps_done,
    write_config,
    write_rows,
)
from pairs import Pair
from processes import flags, only_error, warnings_in
from reference import read_state, read_weights
from released import FIXTURES, pinned

COMPACT = {"state": "8bit", "dtype": "bf16"}
SAVED, LAST = 4, 8
FIXTURE = FIXTURES / "checkpoint-v2"


def manifest_of(out, step):
    return json.loads((checkpoint(out, step) / "manifest.json").read_text())


def stored_bytes(out, step):
    return sum(path.stat().st_size for path in checkpoint(out, step).glob("*.safetensors"))


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A job whose pieces end inside blocks, and its folders: saved by flag, and unbroken."""
    folder = tmp_path_factory.mktemp("origin")
    job = small_job(folder, hidden_size=40, num_key_value_heads=1, tie_word_embeddings=True)
    job |= {"dtype": "bf16", "lr": 3e-3}
    for state in ("exact", "8bit"):
        forked.train_on_ranks(4, **job, state=state, out=folder / state, steps=SAVED, tp=2, zero=3)
    forked.train(**job, out=folder / "unbroken", steps=LAST)
    return job, folder


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {"micro_batch": 1}),
        (3, {"zero": 3, "wire": "8bit", "dtype": "fp32"}),
        (2, {"zero": 2, "grad_wire": "int4", "weight_wire": "int4"}),
        (4, {"tp": 2, "pp": 2}),
    ],
    ids=["accumulating", "ZeRO-3 in fp32", "int4 changes", "tp and pp"],
)
def test_a_run_resumes_bit_for_bit_in_its_own_layout(ranks, layout, origin, out, tmp_path):
    job = origin[0] | COMPACT | layout
    forked.train_on_ranks(ranks, **job, out=out, steps=SAVED)
    for folder in (out, tmp_path / "unbroken"):
        forked.train_on_ranks(ranks, **job, out=folder, steps=LAST)
    assert_identical_runs(out, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("saved", "resumed"), [("8bit", "8bit"), ("8bit", None), ("exact", "8bit")]
)
def test_a_checkpoint_loads_in_another_layout_with_or_without_the_flag(saved, resumed, origin, out):
    job, folder = origin
    shutil.copytree(folder / saved, out)
    output = forked.train_on_ranks(3, **job, state=resumed, out=out, steps=LAST, zero=1)
    assert f"Resuming from step {SAVED}." in output
    assert warnings_in(output) == []
    assert column(out, "loss") == pytest.approx(column(folder / "unbroken", "loss"), rel=2e-3)
    assert manifest_of(out, LAST)["version"] == (2 if resumed else 1)

    actual, expected = (read_state(checkpoint(one, LAST)) for one in (out, folder / "unbroken"))
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert (actual[key] - values).norm() < 0.1 * values.norm(), key


def test_a_checkpoint_holds_the_compact_state_and_exports_it_whole(origin, call, out):
    folder = origin[1]
    assert stored_bytes(folder / "8bit", SAVED) < 0.55 * stored_bytes(folder / "exact", SAVED)
    for path in checkpoint(folder / "8bit", SAVED).glob("*.safetensors"):
        assert {one.dtype for one in load_file(path).values()} <= {torch.uint8, torch.float32}
    call("export", folder / "8bit", "--out", out)
    state = read_state(checkpoint(folder / "8bit", SAVED))
    weights = {name: values for (name, role), values in state.items() if role == "weight"}
    for model in (out, folder / "8bit/model"):
        torch.testing.assert_close(read_weights(model), weights, rtol=0, atol=0)


def test_damage_to_compact_values_is_found(origin, call, out, tmp_path):
    shutil.copytree(origin[1] / "8bit", out)
    piece = next(one for one in manifest_of(out, SAVED)["pieces"] if "format" in one)
    flip(checkpoint(out, SAVED) / piece["file"], piece["offset"] + 5)
    output = call("export", checkpoint(out, SAVED), "--out", tmp_path / "exported", status=2)
    assert f"of {piece['name']} does not match its checksum" in only_error(output)


def test_the_stored_version_2_checkpoint_opens_and_trains_on(out, call, tmp_path):
    shutil.copytree(FIXTURE / "step-3", checkpoint(out, 3))
    call("export", out, "--out", tmp_path / "exported")
    state = read_state(FIXTURE / "step-3")
    for name, values in read_weights(tmp_path / "exported").items():
        assert values.equal(state[name, "weight"]), name
    # bf16 matmuls differ between processors, so the pinned run went on in fp32.
    files = {"model": FIXTURE, "data": FIXTURE / "rows.jsonl", "out": out}
    forked.train(config=FIXTURE / "job.toml", **files, steps=6, dtype="fp32", state="exact")
    assert column(out, "loss") == pytest.approx(pinned(FIXTURE)["loss"], abs=1e-4)


def test_a_survivor_saves_compact_state(job, out, tmp_path):
    job |= COMPACT | {"save_every": 0}
    with forked.start_training(2, **job, steps=ENDLESS) as (survivor, victim):
        survivor.wait_for(lambda: steps_done(out) >= 3)
        victim.signal(signal.SIGKILL)
        step = int(re.search(r"Saved step (\d+) before ending", survivor.finish(1))[1])
    for folder in (out, tmp_path / "unbroken"):
        forked.train_on_ranks(2, **job | {"out": folder}, steps=step + 2)
    assert_identical_runs(out, tmp_path / "unbroken")


def test_the_summary_gives_the_bytes_and_names_the_accumulators(job, out, tmp_path):
    job |= COMPACT | {"model": "tiny", "steps": 1, "seq_len": 32}
    output = forked.train(**job)
    assert "storage trained matrices in bf16 and an 8-bit correction, with fp8 gradients" in output
    assert "accumulators" not in output
    parameters = sum(values.numel() for values in read_weights(out / "model").values())
    assert 6 < column(out, "state_bytes")[0] / parameters <= 6.3

    output = forked.train(**job | {"out": tmp_path / "second"}, micro_batch=1)
    megabytes = re.search(r"^memory .* fp32 accumulators .* take ([\d.]+) MB", output, re.MULTILINE)
    assert float(megabytes[1]) == pytest.approx(4 * parameters / 1e6, rel=0.02)


def test_a_model_that_transformers_computes_learns_as_with_exact_state(tmp_path):
    model = write_tiny_model("qwen3_moe", tmp_path / "start")
    job = {"model": model, "data": write_rows(tmp_path / "rows.jsonl", ROWS), "dtype": "bf16"}
    job |= {"steps": 4, "lr": 1e-3, "zero": 3}
    for state in ("exact", "8bit"):
        forked.train_on_ranks(2, **job, state=state, out=tmp_path / state)
    exact, compact = (column(tmp_path / state, "loss") for state in ("exact", "8bit"))
    assert exact[-1] < 0.97 * exact[0]
    assert compact == pytest.approx(exact, rel=5e-3)
    sizes = [column(tmp_path / state, "state_bytes")[0] for state in ("exact", "8bit")]
    assert sizes[1] < 0.5 * sizes[0]


@pytest.mark.parametrize(
    ("edge", "cloud", "versions"),
    [("8bit", None, [2, 2]), ("8bit", "exact", [2, 1]), ("exact", "8bit", [1, 2])],
)
def test_a_cloud_follows_its_edge_unless_it_has_its_own_flag(edge, cloud, versions, tmp_path, keys):
    pair = Pair(tmp_path, keys, small_job(tmp_path, num_hidden_layers=3) | {"state": edge})
    with pair.listening_cloud(state=cloud) as far, pair.edge(steps=2) as near:
        assert warnings_in(near.finish() + far.finish()) == []
    assert [manifest_of(out, 2)["version"] for out in (pair.edge_out, pair.cloud_out)] == versions


def test_a_mirror_restores_a_cloud_s_compact_state(tmp_path, keys):
    job = small_job(tmp_path, num_hidden_layers=3) | {"state": "8bit", "mirror_cloud": True}
    pair, unbroken = Pair(tmp_path, keys, job), Pair(tmp_path / "unbroken", keys, job)
    pair.finish(steps=SAVED)
    shutil.rmtree(pair.cloud_out)
    for sites in (pair, unbroken):
        sites.finish(steps=LAST)
    assert_identical_runs(pair.edge_out, unbroken.edge_out)


def test_a_plan_fits_with_the_flag_where_it_does_not_without(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20}
    job = {"model": write_config(tmp_path / "1b", **sizes), "batch": 1, "dtype": "bf16"}
    job |= {"device": "cpu", "ranks": 1, "gflops": 100, "memory_gb": 9, "seq_len": 128}
    assert "--state 8bit" in only_error(forked.run("plan", 2, **job))
    output = forked.run("plan", **job, state="8bit")
    assert " ".join(flags(state="8bit")) in output.splitlines()[-1]
