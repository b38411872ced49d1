"""Machines of unequal speed and memory at one site, and planning for an edge and a cloud."""

import os
import re
import shlex
from contextlib import ExitStack

import pytest

import forked
from bench.job import SMOLLM2_135M
from files import write_config, write_rows
from processes import Process, only_error, start_ranks
from reference import assert_matches_reference, load_model, masked_rows, plain_sgd, write_model


@pytest.fixture
def smol(tmp_path):
    return {"model": write_config(tmp_path / "smol", **SMOLLM2_135M.config()), "batch": 24}


def layouts_in(output):
    """Seconds, MB of memory and flags, fastest first."""
    rows = re.findall(r"^ +([\d.]+) +(\d+) +[\d.]+  (--.*)", output, re.MULTILINE)
    return [(float(seconds), int(memory), words) for seconds, memory, words in rows]


def test_under_a_launcher_each_rank_speaks_for_its_own_machine(smol):
    machines = [{"memory_gb": 30, "gflops": 300}, {"memory_gb": 3, "gflops": 60}]
    commands = [forked.command_of("plan", **smol, **machine) for machine in machines]
    with start_ranks(commands, start=forked.Fork) as ranks:
        output = "".join(rank.finish() for rank in ranks)
    assert "rank 0: 30.0 GB and 300 GFLOP/s; rank 1: 3.0 GB and 60 GFLOP/s" in output
    layouts = layouts_in(output)
    assert "--shares 100,20" in layouts[0][2]
    assert max(memory for _, memory, _ in layouts) <= 3000

    # The same machines as a list, and then as if both were the slower.
    link = {"link_mbit": 20_000}
    listed = layouts_in(forked.run("plan", **smol, **link, memory_gb="30,3", gflops="300,60"))
    assert listed[0][2] == layouts[0][2]
    slow = layouts_in(forked.run("plan", **smol, **link, ranks=2, memory_gb=3, gflops=60))
    assert slow[0][0] > 2.5 * listed[0][0]


def test_layers_follow_speed_until_memory_forbids_it(smol):
    def stages(memory_gb):
        output = forked.run("plan", **smol, link_mbit=10, memory_gb=memory_gb, gflops="60,300")
        found = re.search(r"--pp 2 --stage-layers (\S+)", layouts_in(output)[0][2])
        return [int(count) for count in found[1].split(",")]

    assert stages("30,30") == [0, 30, 0]
    assert 0 < stages("30,1.2")[1] < 20


def test_a_split_gives_the_edge_as_many_layers_as_it_can_keep_up_with(smol):
    def plan(**edge):
        cloud = {"cloud_gflops": 300, "cloud_memory_gb": 30, "link_mbit": 100, "latency_ms": 40}
        return forked.run("plan", **smol, **cloud, wire="8bit", **edge)

    assert layouts_in(plan(gflops=30, memory_gb=8))[0][2].startswith("--edge-layers 1,1 ")
    output = plan(gflops=300, memory_gb=8)
    back = int(re.match(r"--edge-layers 1,(\d+)", layouts_in(output)[0][2])[1])
    assert 8 <= back <= 13  # the head is worth about seven of the thirty layers
    cloud, edge = (shlex.split(line) for line in output.splitlines()[-2:])
    assert cloud[:2] == ["farspan", "cloud"]
    assert {"--cloud", f"1,{back}"} <= set(edge)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"gflops": "1,2,3", "memory_gb": "1,2"},
            "--memory-gb has 2 numbers, but the plan is for 3",
        ),
        (
            {"gflops": 1, "cloud_gflops": 5},
            "give --cloud-gflops, --cloud-memory-gb and --link-mbit",
        ),
        ({"gflops": "9,9", "memory_gb": "9,0.01"}, "is predicted to fit in the memory of each"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(smol, options, message):
    assert message in only_error(forked.run("plan", 2, **smol, **options, link_mbit=100))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs a core for each rank")
def test_shares_auto_gives_a_busy_machine_less_and_changes_no_result(tmp_path, out):
    rows = masked_rows(3)
    model = write_model(tmp_path / "start")
    options = plain_sgd(model=model, data=write_rows(tmp_path / "rows.jsonl", rows), out=out)
    cores = sorted(os.sched_getaffinity(0))[:2]
    command = forked.command_of("train", **options, shares="auto")
    with ExitStack() as stack:
        ranks = stack.enter_context(start_ranks([command] * 2, start=forked.Fork))
        for rank, core in zip(ranks, cores, strict=True):
            os.sched_setaffinity(rank.pid, {core})
        for _ in range(3):
            stack.enter_context(
                Process(["taskset", "-c", cores[1], "sh", "-c", "while :; do :; done"])
            )
        output = "".join(rank.finish() for rank in ranks)
    assert float(re.search(r"shares 100:([\d.]+)", output)[1]) < 70
    assert 'shares = "auto"' in (out / "options.toml").read_text()
    assert_matches_reference(out, load_model(model), rows, options)
