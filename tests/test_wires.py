"""Overlap on real Gloo connections, changes in place of weights, and a real model's outliers."""

import json

import pytest
import torch

import forked
from files import (
    assert_identical_runs,
    checkpoint,
    column,
    fetch_from_hub,
    read_metrics,
    write_config,
)
from pairs import Pair
from processes import warnings_in
from reference import read_state

CHANGES = {"zero": 1, "weight_wire": "int4"}
TEXT = "".join(
    f"On day {day}, the {animal} carried {3 * day} stones across the river.\n"
    for day, animal in enumerate(["otter", "heron", "badger", "fox"] * 10, start=1)
)


@pytest.mark.parametrize(
    "layout",
    [{}, {"grad_wire": "int4", "dtype": "bf16"}, {"zero": 2, "micro_batch": 1}, {"zero": 3}],
    ids=str,
)
def test_overlap_changes_no_bit(layout, job, out, tmp_path):
    job |= layout | {"steps": 12, "bucket_mb": 0.001, "save_every": 5, "clip": 0.5}
    forked.train_on_ranks(3, **job, trace=tmp_path / "trace.json")
    forked.train_on_ranks(3, **job | {"out": tmp_path / "serial"}, no_overlap=True)
    assert_identical_runs(out, tmp_path / "serial")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "preview" for event in events) == ("zero" not in layout)


# Adapters of an odd rank end inside a block.
@pytest.mark.parametrize("flags", [{}, {"dtype": "bf16"}, {"lora_rank": 7}], ids=str)
def test_a_run_that_sends_changes_resumes_bit_for_bit(flags, job, out, tmp_path):
    job |= CHANGES | flags
    forked.train_on_ranks(2, **job, steps=4)
    forked.train_on_ranks(2, **job, steps=9)
    unbroken = tmp_path / "unbroken"
    forked.train_on_ranks(2, **job | {"out": unbroken}, steps=9)
    assert_identical_runs(out, unbroken)
    first, *later = column(unbroken, "weight_wire_bytes")
    assert max(later) < first / 2


def test_changes_can_be_turned_on_and_off_in_any_layout(job, out, tmp_path):
    forked.train(**job | {"out": tmp_path / "exact"}, steps=9)
    forked.train(**job, steps=3)
    forked.train_on_ranks(3, **job | CHANGES, steps=6)
    assert "copy" in {role for _, role in read_state(checkpoint(out, 6))}
    forked.train_on_ranks(2, **job, zero=3, steps=9)
    assert "copy" not in {role for _, role in read_state(checkpoint(out, 9))}
    assert column(out, "loss") == pytest.approx(column(tmp_path / "exact", "loss"), rel=0.005)


def test_sites_agree_on_int4(job, keys, tmp_path):
    write_config(job["model"], num_hidden_layers=3)
    job |= {"steps": 3, "micro_batch": 4}
    lines = {}
    for wire in ("int8", "int4"):
        pair = Pair(tmp_path / wire, keys, job)
        edge, cloud = pair.finish(activation_wire=wire)
        assert warnings_in(edge + cloud) == []
        assert f"over {wire} activations" in cloud
        lines[wire] = read_metrics(pair.edge_out)[-1]
    assert lines["int4"]["activation_wire_bytes"] < 0.8 * lines["int8"]["activation_wire_bytes"]
    assert lines["int4"]["loss"] == pytest.approx(lines["int8"]["loss"], rel=0.01)


def test_outliers_of_smollm2_do_not_spoil_an_update(tmp_path):
    model = fetch_from_hub("HuggingFaceTB/SmolLM2-135M", ["*.json", "model.safetensors"])
    (tmp_path / "ledger.txt").write_text(TEXT)
    job = {"model": model, "data": tmp_path / "ledger.txt", "steps": 1, "optimizer": "sgd"}
    job |= {"batch": 4, "micro_batch": 4, "seq_len": 48, "pp": 2, "stage_layers": "7,16,7"}
    # Adapters start at zero on one side, so that side is the update, and the files are small.
    job |= {"lora_rank": 16, "adapter_only": True, "clip": 0, "warmup": 0}

    def update(wire):
        forked.train_on_ranks(2, **job, out=tmp_path / wire, activation_wire=wire)
        state = read_state(checkpoint(tmp_path / wire, 1))
        return torch.cat([state[key].flatten() for key in sorted(state) if "lora_B" in key[0]])

    exact = update("exact")
    for wire, limit in (("int8", 0.04), ("int4", 0.2)):
        assert (update(wire) - exact).norm() < limit * exact.norm(), wire
        assert 0 < column(tmp_path / wire, "activation_wire_error")[0] < limit
