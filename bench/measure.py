"""Measures a trainer from outside, so that Farspan and its peers are measured alike.

Whenever a line appears in metrics.jsonl, the clock and the kernel's byte counters are read. Two
such samples stand at the same point of their steps, so what lies between them is whole steps. The
first steps are left out, and so is the last, which a checkpoint and the export follow.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.hosts import TwoHosts, two_hosts
from bench.job import Job, Trainer
from bench.ranks import Rank, RunError, start_local, wait, watch

WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second
POLL_SECONDS = 0.004
TIMEOUT_SECONDS = 1800

Metrics = list[dict[str, float]]


@dataclass(frozen=True)
class Link:
    """Two hosts of one core each."""

    megabits: int | None  # None: open
    ranks_per_host: int = 1


@dataclass(frozen=True)
class Sample:
    step: int
    seconds: float
    sent_bytes: list[int]  # by each host


@dataclass(frozen=True)
class Run:
    seconds: float  # a step, the median
    sent_bytes: float  # a step, by the host that sent more
    peak_bytes: list[int]  # resident, for each rank
    metrics: Metrics  # the trainer's own lines for the measured steps


@dataclass(frozen=True)
class Result:
    """The runs of one trainer, and their medians."""

    name: str
    runs: list[Run]

    @property
    def seconds(self) -> float:
        return statistics.median(run.seconds for run in self.runs)

    @property
    def sent_bytes(self) -> float:
        return statistics.median(run.sent_bytes for run in self.runs)

    @property
    def peak_bytes(self) -> float:
        return statistics.median(max(run.peak_bytes) for run in self.runs)

    def metric(self, field: str) -> float:
        return statistics.median(line[field] for run in self.runs for line in run.metrics)


def announce(text: str) -> None:
    print(f"running {text}", file=sys.stderr, flush=True)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="farspan-bench-") as folder:
        yield Path(folder)


def read_metrics(out: Path) -> Metrics:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def sample_steps(hosts: TwoHosts, ranks: Sequence[Rank], metrics: Path) -> list[Sample]:
    """Follows the ranks to their end. Steps that end within one poll share a sample."""
    samples = []
    size = 0
    for _ in watch(ranks, TIMEOUT_SECONDS, POLL_SECONDS):
        if metrics.exists() and metrics.stat().st_size != size:
            now, sent = time.perf_counter(), hosts.sent_bytes()
            text = metrics.read_bytes()
            size = len(text)
            if text.endswith(b"\n"):
                samples.append(Sample(text.count(b"\n"), now, sent))
    return samples


def measure(trainer: Trainer, job: Job, link: Link) -> Run:
    announce(trainer.name)
    last = WARM_UP_STEPS + trainer.steady_steps
    with scratch() as folder, two_hosts(link.megabits) as hosts:
        out = folder / "out"
        command = [*trainer.command, *job.write(folder, last + 1), "--out", str(out)]
        with hosts.start(command, folder, link.ranks_per_host, pin=True) as ranks:
            samples = sample_steps(hosts, ranks, out / "metrics.jsonl")
        metrics = read_metrics(out)[WARM_UP_STEPS:last]

    steady = [sample for sample in samples if WARM_UP_STEPS <= sample.step <= last]
    if len(steady) < 2:
        raise RunError(f"{trainer.name} did not write its metrics step by step")
    seconds = [(b.seconds - a.seconds) / (b.step - a.step) for a, b in itertools.pairwise(steady)]
    begin, end = steady[0], steady[-1]
    sent = max(b - a for a, b in zip(begin.sent_bytes, end.sent_bytes, strict=True))
    peaks = [rank.peak_bytes for rank in ranks]
    return Run(statistics.median(seconds), sent / (end.step - begin.step), peaks, metrics)


def compare(trainers: Sequence[Trainer], job: Job, link: Link, repeats: int) -> list[Result]:
    """The trainers take turns, so that a slow spell of the machine falls on all of them."""
    results = [Result(trainer.name, []) for trainer in trainers]
    for _ in range(repeats):
        for trainer, result in zip(trainers, results, strict=True):
            result.runs.append(measure(trainer, job, link))
    return results


def run_locally(trainer: Trainer, job: Job, ranks: int, steps: int) -> tuple[Metrics, list[int]]:
    """An untimed run on loopback: its metrics, and each rank's peak of resident memory."""
    announce(trainer.name)
    with scratch() as folder:
        out = folder / "out"
        command = [*trainer.command, *job.write(folder, steps), "--out", str(out)]
        with start_local(command, folder, ranks) as started:
            wait(started, TIMEOUT_SECONDS)
        return read_metrics(out), [rank.peak_bytes for rank in started]
