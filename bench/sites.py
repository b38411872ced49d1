"""An edge and a cloud of one core each, joined by a relay that adds a rate limit and a delay."""

import itertools
import os
import socket
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.job import Job, farspan
from bench.measure import (
    TIMEOUT_SECONDS,
    WARM_UP_STEPS,
    Result,
    Run,
    Sample,
    announce,
    read_metrics,
    scratch,
)
from bench.ranks import Rank, RunError, wait, watch
from bench.relay import HOST, Relay
from bench.report import Report

FARSPAN = (sys.executable, "-m", "farspan")
JOB = Job(batch=32, micro_batch=1)
TIMED_STEPS = 3
POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Setting:
    edge_layers: str | None  # None: one rank, and no cloud
    megabits: int | None = None  # None: open
    round_trip: float = 0

    @property
    def name(self) -> str:
        if self.edge_layers is None:
            return "one rank"
        link = f"{self.megabits} Mbit/s, {1000 * self.round_trip:g} ms" if self.megabits else "open"
        return f"--edge-layers {self.edge_layers}, {link}"


@contextmanager
def start_pinned(command: Sequence[str], core: int, log: Path) -> Iterator[Rank]:
    cores = sorted(os.sched_getaffinity(0))
    pinning = ["taskset", "--cpu-list", str(cores[core % len(cores)])]
    rank = Rank([*pinning, *command], os.environ | {"OMP_NUM_THREADS": "1"}, log)
    try:
        yield rank
    finally:
        rank.kill()


@contextmanager
def start_sites(
    train: Sequence[str], folder: Path, megabits: int | None = None, round_trip: float = 0
) -> Iterator[tuple[list[Rank], Relay]]:
    """Runs the command `train` as an edge, and a cloud that keeps its files in `folder`."""
    folder.mkdir()
    keys = folder / "keys"
    with start_pinned([*FARSPAN, "keygen", "--out", str(keys)], 0, folder / "keygen.log") as keygen:
        wait([keygen], TIMEOUT_SECONDS)
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
        relay = Relay(port, megabits, round_trip)  # while the port is held, so it gets another
    edge = [*train, "--cloud", f"{HOST}:{relay.port}", "--key", str(keys / "edge.pem")]
    cloud = [*FARSPAN, "cloud", "--listen", f"{HOST}:{port}", "--key", str(keys / "cloud.pem")]
    cloud += ["--model", train[train.index("--model") + 1], "--out", str(folder / "cloud")]
    with (
        relay,
        start_pinned(edge, 0, folder / "edge.log") as first,
        start_pinned([*cloud, "--threads", "1"], 1, folder / "cloud.log") as second,
    ):
        yield [first, second], relay


def follow(ranks: Sequence[Rank], relay: Relay | None, metrics: Path) -> list[Sample]:
    """The first sight of each step's line."""
    samples: dict[int, Sample] = {}
    for _ in watch(ranks, TIMEOUT_SECONDS, POLL_SECONDS):
        step = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        if step not in samples:
            samples[step] = Sample(step, time.perf_counter(), relay.sent_bytes() if relay else [0])
    return list(samples.values())


def measure(setting: Setting) -> Run:
    announce(setting.name)
    last = WARM_UP_STEPS + TIMED_STEPS
    with scratch() as folder, ExitStack() as stack:
        out = folder / "out"
        train = [*farspan("").command, *JOB.write(folder, last + 1), "--out", str(out)]
        if setting.edge_layers is None:
            ranks, relay = [stack.enter_context(start_pinned(train, 0, folder / "rank.log"))], None
        else:
            train += ["--edge-layers", setting.edge_layers, "--wire", "8bit"]
            ranks, relay = stack.enter_context(
                start_sites(train, folder / "sites", setting.megabits, setting.round_trip)
            )
        samples = follow(ranks, relay, out / "metrics.jsonl")
        metrics = read_metrics(out)[WARM_UP_STEPS:last]

    steady = [sample for sample in samples if WARM_UP_STEPS <= sample.step <= last]
    if len(steady) <= TIMED_STEPS:
        raise RunError(f"{setting.name} did not write its metrics step by step")
    seconds = statistics.median(b.seconds - a.seconds for a, b in itertools.pairwise(steady))
    sent = max(b - a for a, b in zip(steady[0].sent_bytes, steady[-1].sent_bytes, strict=True))
    return Run(seconds, sent / TIMED_STEPS, [rank.peak_bytes for rank in ranks], metrics)


def sites(report: Report, repeats: int) -> None:
    settings = [
        Setting("1,1"),
        Setting("1,1", megabits=100, round_trip=0.04),
        Setting("1,1", megabits=20, round_trip=0.1),
        Setting("2,1"),
        Setting(None),
    ]
    results = [Result(setting.name, []) for setting in settings]
    # The settings take turns, so that a slow spell of the machine falls on all of them.
    for _ in range(repeats):
        for setting, result in zip(settings, results, strict=True):
            result.runs.append(measure(setting))
    report.timings(f"{JOB.batch} micro-batches of one row; two sites use --wire 8bit", results)

    depths = {result.name: result.metric("in_flight") for result in results[:-1]}
    rows = [[name, f"{depth:g}"] for name, depth in depths.items()]
    report.table("The depth of the pipeline", ["Setting", "Micro-batches in flight"], rows, depths)

    near, far, farther, other_split, alone = results
    for result, share in ((far, 0.95), (farther, 0.9)):
        ratio = near.seconds / result.seconds
        report.at_least(f"{result.name}: share of the open link's speed", ratio, share)
    best = min(near, other_split, key=lambda result: result.seconds)
    report.at_least(f"{best.name}: speed over one rank", alone.seconds / best.seconds, 1.6)
