"""The runs of docs/tutorial.md, with each held-out loss confirmed by transformers."""

import json
import re
import subprocess
import sys
from pathlib import Path

from bench.job import FARSPAN
from bench.measure import TIMEOUT_SECONDS, announce, read_metrics, scratch
from bench.ranks import wait
from bench.report import Report
from bench.sites import start_sites

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m")
HELD_OUT_SAMPLES = 32
FIELDS = ["--fields", "prompt=question,completion=answer"]
FULL = "--steps 12 --nproc 2 --zero 3 --wire 8bit"
LORA = "--steps 12 --lora-rank 8 --lr 1e-3 --micro-batch 1 --edge-layers 1,1 --wire 8bit"


def confirm(data: Path, model: Path | str, length: int = 0) -> float:
    script = Path(__file__).with_name("held_out.py")
    return float(
        json.loads(subprocess.check_output([sys.executable, script, data, str(length), model]))[0]
    )


def tuning(report: Report, questions: Path) -> None:
    table: list[list[str]] = []
    with scratch() as folder:
        training, held_out = folder / "train.jsonl", folder / "held-out.jsonl"
        lines = questions.read_bytes().splitlines(keepends=True)
        training.write_bytes(b"".join(lines[:-HELD_OUT_SAMPLES]))
        held_out.write_bytes(b"".join(lines[-HELD_OUT_SAMPLES:]))
        for model in MODELS:
            evaluate = [*FARSPAN, "eval", "--model", model, "--data", str(held_out), *FIELDS]
            before = float(
                re.findall(r"loss (\S+)", subprocess.check_output(evaluate, text=True))[0]
            )
            for flags in (FULL, LORA):
                announce(f"{model} {flags}")
                out = folder / f"out-{len(table)}"
                files = ["--data", str(training), "--eval-data", str(held_out), "--out", str(out)]
                command = [*FARSPAN, "train", "--model", model, *files, *FIELDS, *flags.split()]
                if flags == FULL:
                    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
                else:
                    with start_sites(command, out.with_suffix(".sites")) as (ranks, _):
                        wait(ranks, TIMEOUT_SECONDS)
                after, confirmed = (
                    read_metrics(out)[-1]["eval_loss"],
                    confirm(held_out, out / "model"),
                )
                table.append(
                    [model, flags, *(f"{loss:.4f}" for loss in (before, after, confirmed))]
                )
                report.at_most(
                    f"{model}, {flags}: held-out loss over the first", confirmed / before, 1
                )
    header = ["Model", "Flags", "Before", "After", "transformers on the export"]
    report.table(
        f"Loss on the answers of the last {HELD_OUT_SAMPLES} samples of {questions.name}",
        header,
        table,
        table,
    )
