"""Measures what each lossy wire costs in held-out loss, when fine-tuning a pretrained model.

Every run sees the same samples in the same order, and transformers judges each export.
"""

import subprocess
from pathlib import Path

from bench.job import FARSPAN
from bench.measure import announce, read_metrics, scratch
from bench.report import Report
from bench.tuning import confirm

MODEL = "HuggingFaceTB/SmolLM2-135M"
SEQ_LEN = 128
RECIPE = f"--steps 100 --batch 4 --seq-len {SEQ_LEN} --lr 1e-4 --warmup 10"
HELD_OUT_CHARACTERS = 30_000
PIPELINE = "--nproc 2 --pp 2 --micro-batch 1"
EXACT = "--nproc 2 --zero 1"
# Wires that serve different tensors share a run, which is the harder test.
LOSSY = (
    "--nproc 2 --grad-wire int4",
    "--nproc 2 --zero 1 --grad-wire int8 --weight-wire int4",
    "--nproc 2 --zero 3 --wire 8bit",
    "--nproc 2 --zero 1 --grad-wire bf16 --weight-wire fp8",
    f"{PIPELINE} --activation-wire int8",
    f"{PIPELINE} --activation-wire fp8",
    f"{PIPELINE} --activation-wire int4",
    "--nproc 3 --tp 3 --activation-wire int8",
    "--nproc 3 --tp 3 --activation-wire int4",
)


def split_text(text: Path, folder: Path) -> tuple[Path, Path]:
    """Writes the text to train on, and its end, which is held out."""
    training, held_out = folder / "training.txt", folder / "held-out.txt"
    content = text.read_text(encoding="utf-8")
    training.write_text(content[:-HELD_OUT_CHARACTERS], encoding="utf-8")
    held_out.write_text(content[-HELD_OUT_CHARACTERS:], encoding="utf-8")
    return training, held_out


def fine_tune(flags: str, training: Path, held_out: Path) -> tuple[float, float]:
    """The loss of the first step, and that of the export on the held-out text."""
    announce(flags)
    with scratch() as out:
        files = ["--model", MODEL, "--data", str(training), "--out", str(out)]
        command = [*FARSPAN, "train", "--device", "cpu", *files, *f"{RECIPE} {flags}".split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return read_metrics(out)[0]["loss"], confirm(held_out, out / "model", SEQ_LEN)


def quality(report: Report, text: Path) -> None:
    with scratch() as folder:
        training, held_out = split_text(text, folder)
        before = confirm(held_out, MODEL, SEQ_LEN)
        losses: dict[str, tuple[float, float]] = {}
        rows = []
        for flags in (EXACT, *LOSSY):
            first, last = losses[flags] = fine_tune(flags, training, held_out)
            gap = 100 * (last / losses[EXACT][1] - 1)
            rows.append([flags, f"{first:.4f}", f"{last:.4f}", f"{gap:+.3f}%"])
            announce(f"ended: {rows[-1]}")
            if flags != EXACT:
                report.at_most(f"{flags}: held-out loss, % from exact", abs(gap), 0.5)
    report.table(
        f"{MODEL} on {text.name} with `{RECIPE}`; the held-out loss starts at {before:.4f}",
        ["Flags", "Loss of step 1", "Held-out loss", "Difference from exact"],
        rows,
        losses,
    )
