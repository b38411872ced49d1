"""Compares every layout with every peer trainer on the bench job, at each link bandwidth."""

import functools
import importlib.util
import re
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

from bench.job import FARSPAN, ON_ATEN, Job, Trainer, farspan, peer
from bench.measure import Link, Result, compare, scratch
from bench.report import Report

JOB = Job()
OPEN, GIGABIT, SLOW, SLOWEST = LINKS = [Link(None), Link(1000), Link(100), Link(20)]
OPEN_MEGABITS = 20_000  # about what a veth pair carries

OURS = {
    "exact": farspan("--wire exact"),
    "fp8": farspan("--grad-wire fp8"),
    "int4": farspan("--grad-wire int4"),
    "zero 1": farspan("--zero 1"),
    "changes": farspan("--zero 1 --grad-wire int4 --weight-wire int4"),
    "zero 2 8bit": farspan("--zero 2 --wire 8bit"),
    "zero": farspan("--zero 3"),
    "zero 8bit": farspan("--zero 3 --wire 8bit"),
    "tp": farspan("--tp 2 --micro-batch 8"),
    "tp 8bit": farspan("--tp 2 --micro-batch 8 --wire 8bit"),
    "pp 8bit": farspan("--pp 2 --micro-batch 1 --wire 8bit"),
}
DATA_PARALLEL = [key for key in OURS if not key.startswith(("tp", "pp"))]
# Extra runs for targets that are ratios of transfer to compute, which a faster matmul makes harder.
EXTRAS = {
    # These replace the chosen settings, because DDP's smallest buckets are its best on this link.
    SLOWEST: {
        "ddp": peer("DDP", "ddp --bucket-mb 1", 2),
        "fp16": peer("DDP, fp16 hook", "ddp --half-gradients --bucket-mb 1", 2),
    },
    OPEN: {"int4 aten": farspan("--grad-wire int4", aten=True)},
    GIGABIT: {"tp aten": farspan("--tp 2 --micro-batch 8", aten=True)},
    SLOW: {
        "int4 aten": farspan("--grad-wire int4", aten=True),
        "library": peer("farspan.shard, zero=3", "library"),
        "library 8bit": peer("farspan.shard, zero=3, 8bit", "library --wire 8bit"),
    },
}


def fastest(
    report: Report, link: Link, name: str, settings: Sequence[str], warm_up: int = 1
) -> Trainer:
    """Tries each of a peer's settings once. The comparison then uses fresh runs of the best."""
    trials = compare([peer(flags, flags, warm_up) for flags in settings], JOB, link, repeats=1)
    report.timings(f"Choosing the settings of {name} at {link.name}", trials)
    return peer(name, min(trials, key=lambda trial: trial.seconds).name, warm_up)


def choose_peers(report: Report) -> dict[str, Trainer]:
    # DDP rebuilds its buckets in its second step, and PowerSGD starts in the third.
    buckets = [f"ddp --half-gradients --bucket-mb {size}" for size in (1, 5, 25)]
    fp16_ddp = fastest(report, SLOW, "DDP, fp16 hook", buckets, 2)
    splits = [
        "",
        "--shared-inputs",
        "--shared-inputs --loss-parallel",
        "--sequence-parallel --loss-parallel",
    ]
    schedules = ["--micro-batch 1", "--micro-batch 1 --gpipe", "--micro-batch 2"]
    peers = {
        "ddp": peer("DDP", f"ddp --bucket-mb {fp16_ddp.flags[-1]}", 2),
        "fp16": fp16_ddp,
        # With several buckets its hook's collectives race on Gloo, and the ranks abort.
        "power": peer("DDP, PowerSGD rank 4", "ddp --power-rank 4 --bucket-mb 100", 3),
        "fsdp": peer("FSDP2", "fsdp2"),
        "fsdp bf16": peer("FSDP2, bf16 gradients", "fsdp2 --half-gradients"),
        "dtensor": fastest(
            report, GIGABIT, "DTensor tensor parallel", [f"tensor {s}" for s in splits]
        ),
        "pipeline": fastest(
            report, SLOW, "torch.distributed.pipelining", [f"pipeline {s}" for s in schedules]
        ),
    }
    if importlib.util.find_spec("deepspeed"):
        peers["deepspeed"] = peer("DeepSpeed ZeRO-3", "deepspeed", 2)
    return peers


def plan(flags: Sequence[str], aten: bool = False) -> str:
    with scratch() as folder:
        model = JOB.write(folder, 1)[1]
        job = ["--model", model, "--batch", str(JOB.batch), "--seq-len", str(JOB.positions)]
        command = [
            *(ON_ATEN if aten else ()),
            *FARSPAN,
            "plan",
            "--device",
            "cpu",
            "--threads",
            "1",
        ]
        return subprocess.check_output([*command, *job, *flags], text=True)


@functools.cache
def matmul_gflops(*, aten: bool) -> float:
    """GFLOP/s of one core in large matmuls, as the median of three `farspan plan` commands."""
    return statistics.median(
        float(re.findall(r"(\d+) GFLOP/s", plan([], aten))[0]) for _ in range(3)
    )


def check_plan(report: Report, results: dict[Link, dict[str, Result]]) -> None:
    rows, worst = [], [0.0, 0.0, 0.0]
    for link in LINKS:
        for key, trainer in OURS.items():
            flags = dict(zip(trainer.flags[::2], trainer.flags[1::2], strict=True))
            layout = "".join(
                f"{name} {flags.pop(name)} " for name in ("--tp", "--pp", "--zero") if name in flags
            )
            flags = {"--micro-batch": str(JOB.micro_batch), "--ranks": "2"} | flags
            flags |= {
                "--link-mbit": str(link.megabits or OPEN_MEGABITS),
                "--gflops": str(matmul_gflops(aten=False)),
            }
            listing = plan([word for pair in flags.items() for word in pair])
            (line,) = re.findall(
                rf"^ *(\S+) +(\S+) +(\S+)  {layout}--micro-batch", listing, re.MULTILINE
            )
            result = results[link][key]
            measured = (
                result.seconds,
                result.metric("peak_bytes") / 1e6,
                result.metric("sent_bytes") / 1e6,
            )
            errors = [100 * (float(a) / b - 1) for a, b in zip(line, measured, strict=True)]
            worst = [max(old, abs(new)) for old, new in zip(worst, errors, strict=True)]
            rows.append([link.name, trainer.name, *(f"{error:+.1f}%" for error in errors)])
    report.table(
        "`farspan plan` against the measurements",
        ["Link", "Trainer", "Seconds", "Memory", "Bytes"],
        rows,
        rows,
    )
    for what, error, limit in zip(
        ("step time", "memory", "bytes"), worst, (20, 15, 2), strict=True
    ):
        report.at_most(f"farspan plan: largest error in {what}, %", error, limit)


def floor_of(results: dict[Link, dict[str, Result]], link: Link, key: str) -> float:
    """The larger of the time on an open link and the time of the bytes on this one."""
    transfer_seconds = results[link][key].sent_bytes * 8 / 1e6 / (link.megabits or OPEN_MEGABITS)
    return max(transfer_seconds, results[OPEN][key].seconds)


def check_targets(report: Report, results: dict[Link, dict[str, Result]]) -> None:
    def faster(link: Link, ours: str, theirs: str, least: float) -> None:
        one, other = results[link][ours], results[link][theirs]
        report.at_least(
            f"{one.name}, {link.name}: speed over {other.name}", other.seconds / one.seconds, least
        )

    for link in (SLOW, SLOWEST):
        for key in DATA_PARALLEL:
            result = results[link][key]
            ratio = result.seconds / floor_of(results, link, key)
            report.at_most(f"{result.name}, {link.name}: time over its floor", ratio, 1.15)
        faster(link, "exact", "ddp", 1)
    for link in LINKS:
        faster(link, "tp", "dtensor", 1)

    slow = results[SLOW]
    for key, megabytes in (("fp8", 14.6), ("zero", 84), ("zero 8bit", 22), ("tp", 105)):
        report.at_most(
            f"{slow[key].name}: MB per rank per step", slow[key].sent_bytes / 1e6, megabytes
        )
    faster(SLOW, "fp8", "fp16", 1.5)
    faster(SLOW, "zero", "fsdp", 1.5)
    faster(SLOW, "zero 8bit", "fsdp bf16", 4)
    for key in ("tp", "tp aten"):
        faster(GIGABIT, key, "dtensor", 1.4)
        split = results[GIGABIT][key]
        hidden = 1 - split.metric("wait_seconds") / (split.sent_bytes * 8 / 1e9)
        report.at_least(f"{split.name}, {GIGABIT.name}: share of transfer time hidden", hidden, 0.6)
    for key in ("int4", "int4 aten"):
        faster(SLOW, key, "power", 1)
        kept = results[OPEN][key].seconds / slow[key].seconds
        report.at_least(
            f"{slow[key].name}, {SLOW.name}: share of the open link's speed", kept, 0.85
        )
    for ours, trainer in (("library", "zero"), ("library 8bit", "zero 8bit")):
        kept = slow[trainer].seconds / slow[ours].seconds
        report.at_least(f"{slow[ours].name}: share of the trainer's speed over FSDP2", kept, 0.85)


def summarise(report: Report, results: dict[Link, dict[str, Result]], keys: Sequence[str]) -> None:
    def cell(link: Link, key: str) -> str:
        result = results[link][key]
        times = [run.seconds for run in result.runs]
        spread = f" ±{(max(times) - min(times)) / 2:.2f}" if len(times) > 1 else ""
        over = f" ({result.seconds / floor_of(results, link, key):.2f})" if link != OPEN else ""
        return f"{result.seconds:.2f}{spread}{over}"

    rows = []
    for key in keys:
        slow = results[SLOW][key]
        costs = [f"{slow.sent_bytes / 1e6:.1f}", f"{slow.peak_bytes / 1e6:.0f}"]
        rows.append([slow.name, *costs, *(cell(link, key) for link in LINKS)])
    header = ["Trainer", "MB sent", "Peak MB", *(link.name for link in LINKS)]
    report.table("Seconds per step: median, half the range, (times the floor)", header, rows, rows)


def draw(results: dict[Link, dict[str, Result]], keys: Sequence[str], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "farspan", "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(9, 4.6), sharey=True, layout="constrained")
    for key, marker in zip(keys, "osD^v<>P" * 3, strict=False):
        speeds = [JOB.tokens() / results[link][key].seconds for link in LINKS]
        label = results[OPEN][key].name.removeprefix("farspan ")
        panels[0 if key in OURS else 1].plot(
            [link.name for link in LINKS], speeds, marker=marker, label=label
        )
    for panel, title in zip(panels, ("Farspan", "Others"), strict=True):
        panel.set(title=title, yscale="log")
        panel.set_yticks(
            [50, 100, 200, 500, 1000, 2000, 4000], labels=[50, 100, 200, 500, 1000, 2000, 4000]
        )
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        panel.legend(frameon=False, loc="lower left", fontsize=8)
    panels[0].set_ylabel("tokens per second")
    figure.savefig(path, metadata={"Date": None})


def links(report: Report, repeats: int) -> None:
    trainers = OURS | choose_peers(report)
    results = {}
    for link in reversed(LINKS):
        chosen = trainers | EXTRAS.get(link, {})
        # On the slowest link, bandwidth alone sets the time, and one repeat takes ten minutes.
        found = compare(list(chosen.values()), JOB, link, 1 if link == SLOWEST else repeats)
        report.timings(f"The bench job, {link.name}", found)
        results[link] = dict(zip(chosen, found, strict=True))
    summarise(report, results, list(trainers))
    check_targets(report, results)
    check_plan(report, results)
    draw(results, list(trainers), report.path.with_suffix(".svg"))
