"""What `--state 8bit` and `--quantize` cost in held-out loss, beside bitsandbytes.

Every fine-tune sees the same samples in the same order, at a constant learning rate.
"""

import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.job import FARSPAN
from bench.measure import announce, read_metrics, scratch
from bench.quality import MODEL, SEQ_LEN, split_text
from bench.ranks import start_local, wait
from bench.report import Report
from bench.tuning import confirm

MB = 1e6
TIMEOUT_SECONDS = 3600
FULL = "--steps 100 --batch 2 --lr 1e-4"
LORA = "--steps 50 --batch 2 --lr 1e-3 --lora-rank 16"
FROM_SCRATCH = "--model tiny --dtype bf16 --steps 300 --batch 4 --seq-len 128 --lr 3e-3 --warmup 20"
SEEDS = range(5)
TRAIN = (*FARSPAN, "train", "--device", "cpu")
OURS = (*TRAIN, "--no-shuffle", "--lr-schedule", "constant")
PEER = (sys.executable, "-m", "bench.bitsandbytes_peer")


@dataclass(frozen=True)
class Outcome:
    state_bytes: float
    peak_bytes: float  # resident
    seconds: float  # per step, the median
    own_loss: float  # as the trainer measures it, on the weights that it holds
    result_loss: float  # as transformers measures it in fp32, on what the trainer wrote

    def row(self) -> list[str]:
        sizes = [f"{size / MB:.0f}" for size in (self.state_bytes, self.peak_bytes)]
        return [*sizes, f"{self.seconds:.2f}", f"{self.own_loss:.4f}", f"{self.result_loss:.4f}"]


def write_samples(text: Path) -> Path:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL)(text.read_text(encoding="utf-8")).input_ids
    samples = [ids[start : start + SEQ_LEN] for start in range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)]
    random.Random(0).shuffle(samples)
    path = text.with_suffix(".jsonl")
    path.write_text("".join(json.dumps({"input_ids": sample}) + "\n" for sample in samples))
    return path


def fine_tune(command: list[str], held_out: Path) -> Outcome:
    with scratch() as folder:
        out = folder / "out"
        with start_local([*command, "--out", str(out)], folder, 1) as ranks:
            wait(ranks, TIMEOUT_SECONDS)
        metrics = read_metrics(out)
        result = out / "adapter" if (out / "adapter").exists() else out / "model"
        return Outcome(
            metrics[-1]["state_bytes"],
            ranks[0].peak_bytes,
            statistics.median(line["seconds"] for line in metrics),
            metrics[-1]["eval_loss"],
            confirm(held_out, result, SEQ_LEN),
        )


def compare_fine_tunes(
    report: Report, text: Path, recipe: str, our_flags: list[str]
) -> dict[str, Outcome]:
    """By Farspan's flags, and under "bitsandbytes" if that is installed."""
    commands = {flags: [*OURS, *flags.split()] for flags in our_flags}
    if importlib.util.find_spec("bitsandbytes"):
        commands["bitsandbytes"] = list(PEER)
    else:
        print("bitsandbytes is not installed, so it is left out.\n")
    outcomes = {}
    with scratch() as folder:
        training, held_out = split_text(text, folder)
        files = [
            "--data",
            str(write_samples(training)),
            "--eval-data",
            str(write_samples(held_out)),
        ]
        threads = ["--threads", str(len(os.sched_getaffinity(0)))]
        for name, command in commands.items():
            announce(name)
            shared = ["--model", MODEL, *files, *threads, *recipe.split()]
            outcomes[name] = fine_tune([*command, *shared], held_out)
            announce(f"ended: {outcomes[name].row()}")
    report.table(
        f"{MODEL} on {text.name} with `{recipe}`",
        [
            "Trainer",
            "Persistent MB",
            "Peak resident MB",
            "Seconds per step",
            "Own loss",
            "Loss of the result",
        ],
        [[name, *outcome.row()] for name, outcome in outcomes.items()],
        {name: asdict(outcome) for name, outcome in outcomes.items()},
    )
    return outcomes


def from_scratch(flags: str, training: Path, held_out: Path) -> float:
    announce(flags)
    with scratch() as out:
        files = ["--data", str(training), "--eval-data", str(held_out), "--out", str(out)]
        command = [*TRAIN, *files, *f"{FROM_SCRATCH} {flags}".split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return read_metrics(out)[-1]["eval_loss"]


def state(report: Report, text: Path) -> None:
    exact, compact = "--state exact", "--state 8bit"
    outcomes = compare_fine_tunes(report, text, f"{FULL} --dtype bf16", [exact, compact])
    gap = outcomes[compact].result_loss / outcomes[exact].result_loss - 1
    report.at_most(f"{MODEL}: held-out loss, % from exact state", 100 * abs(gap), 0.5)
    ratio = outcomes[compact].seconds / outcomes[exact].seconds
    report.at_most(f"{MODEL}: time with --state 8bit over exact", ratio, 1.05)

    with scratch() as folder:
        files = split_text(text, folder)
        losses = {
            flags: [from_scratch(f"{flags} --seed {seed}", *files) for seed in SEEDS]
            for flags in (exact, compact)
        }
    means = {flags: statistics.fmean(values) for flags, values in losses.items()}
    report.table(
        f"Held-out loss on {text.name} after `{FROM_SCRATCH}`",
        ["Flags", *(f"Seed {seed}" for seed in SEEDS), "Mean"],
        [[flags, *(f"{loss:.4f}" for loss in (*losses[flags], means[flags]))] for flags in losses],
        losses,
    )
    gap = means[compact] / means[exact] - 1
    report.at_most("From scratch: mean held-out loss, % from exact state", 100 * abs(gap), 0.5)


def qlora(report: Report, text: Path) -> None:
    nf4 = "--adapter-only --quantize nf4"
    ours = ["--adapter-only", "--adapter-only --quantize int8", nf4]
    outcomes = compare_fine_tunes(report, text, LORA, ours)
    if peer := outcomes.get("bitsandbytes"):
        report.at_most("nf4: own held-out loss", outcomes[nf4].own_loss, peer.own_loss)
        report.at_most(
            "nf4: loss of the adapter on the original model",
            outcomes[nf4].result_loss,
            peer.result_loss,
        )
