"""An edge and a cloud of one core each, joined by a relay with limited bandwidth and a delay."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.job import FARSPAN, Job, farspan
from bench.measure import MAX_STEPS, TIMEOUT_SECONDS, Result, Run, announce, scratch, time_steps
from bench.ranks import Rank, wait
from bench.relay import HOST, Relay
from bench.report import Report

JOB = Job(batch=32, micro_batch=1)
TIMED_STEPS = 3


@dataclass(frozen=True)
class Setting:
    edge_layers: str | None  # None: one rank, and no cloud
    megabits: int | None = None  # None means unlimited
    round_trip: float = 0
    wire: str = "int8"

    @property
    def name(self) -> str:
        if self.edge_layers is None:
            return "one rank"
        link = f"{self.megabits} Mbit/s, {1000 * self.round_trip:g} ms" if self.megabits else "open"
        return f"--edge-layers {self.edge_layers}, {self.wire}, {link}"


@contextmanager
def start_pinned(command: Sequence[str], core: int | None, log: Path) -> Iterator[Rank]:
    """Without a core, it runs wherever there is room."""
    cores = sorted(os.sched_getaffinity(0))
    pinning = [] if core is None else ["taskset", "--cpu-list", str(cores[core % len(cores)])]
    rank = Rank([*pinning, *command], os.environ | {"OMP_NUM_THREADS": "1"}, log)
    try:
        yield rank
    finally:
        rank.kill()


@contextmanager
def start_sites(
    train: Sequence[str],
    folder: Path,
    megabits: int | None = None,
    round_trip: float = 0,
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


def measure(setting: Setting) -> Run:
    announce(setting.name)
    with scratch() as folder, ExitStack() as stack:
        train = farspan("").run(JOB, folder, MAX_STEPS)
        if setting.edge_layers is None:
            alone = stack.enter_context(start_pinned(train, 0, folder / "rank.log"))
            return time_steps([alone], folder / "out", lambda: [0], 1, TIMED_STEPS)
        train += ["--edge-layers", setting.edge_layers, "--activation-wire", setting.wire]
        ranks, relay = stack.enter_context(
            start_sites(train, folder / "sites", setting.megabits, setting.round_trip)
        )
        # Two warm-up steps: one measures the link, and one first touches the chosen depth's memory.
        return time_steps(ranks, folder / "out", relay.sent_bytes, 2, TIMED_STEPS)


def sites(report: Report, repeats: int) -> None:
    settings = [
        Setting("1,1"),
        Setting("1,1", megabits=100, round_trip=0.04),
        Setting("1,1", megabits=20, round_trip=0.1),
        Setting("2,1"),
        Setting(None),
        Setting("1,1", wire="int4"),
        Setting("1,1", megabits=20, round_trip=0.1, wire="int4"),
        Setting("1,1", megabits=10, round_trip=0.1, wire="int4"),
    ]
    results = [Result(setting.name, []) for setting in settings]
    # Interleaves the runs, so that a slow period of the machine affects every setting.
    for _ in range(repeats):
        for setting, result in zip(settings, results, strict=True):
            result.runs.append(measure(setting))
    report.timings(f"{JOB.batch} micro-batches of one sample", results)

    depths = {result.name: result.metric("in_flight") for result in results if result.sent_bytes}
    rows = [[name, f"{depth:g}"] for name, depth in depths.items()]
    report.table("The depth of the pipeline", ["Setting", "Micro-batches in flight"], rows, depths)

    near, far, farther, other_split, alone, near4, farther4, farthest4 = results
    for result, share in ((far, 0.95), (farther, 0.9)):
        ratio = near.seconds / result.seconds
        report.at_least(f"{result.name}: share of the open link's speed", ratio, share)
    best = min(near, other_split, key=lambda result: result.seconds)
    report.at_least(f"{best.name}: speed over one rank", alone.seconds / best.seconds, 1.6)
    kept = min(a.seconds / b.seconds for a, b in zip(near4.runs, farther4.runs, strict=True))
    report.at_least(f"{farther4.name}: least share of the open link's speed", kept, 0.9)
    floor = max(near4.seconds, farthest4.sent_bytes * 8 / 10e6)
    report.at_most(f"{farthest4.name}: time over its floor", farthest4.seconds / floor, 1.15)
