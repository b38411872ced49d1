"""Measures how far lossy wires move one SGD update of a pretrained model, at every cut."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from bench.job import FARSPAN
from bench.measure import announce, read_metrics, scratch
from bench.report import Report

BATCH, SEQ_LEN = 4, 128
RECIPE = (
    f"--steps 1 --batch {BATCH} --micro-batch {BATCH} --seq-len {SEQ_LEN} --optimizer sgd "
    "--lr 1 --warmup 0 --clip 0"
)
# Each model's layers, hidden size, a --tp that suits it, and the limit for int8 in %.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M": (30, 576, 3, 4),
    "distilbert/distilgpt2": (6, 768, 2, 6),
}
INT4_LIMIT, INT4_BITS = 20, 4.6


class Updates:
    """Runs of one step from the same weights, in `folder`."""

    def __init__(self, model: str, text: Path, folder: Path) -> None:
        self._job = ["--model", model, "--data", str(text), "--device", "cpu", *RECIPE.split()]
        self._folder = folder
        self._start, self._exact = self._train("--lr 0", "start"), self._train("", "exact")

    def _train(self, flags: str, name: str) -> Path:
        out = self._folder / name
        command = [*FARSPAN, "train", *self._job, "--out", str(out), *flags.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return out

    def error(self, flags: str) -> tuple[float, dict[str, float]]:
        """The distance from the exact update in % of its length, and the step's metrics."""
        announce(flags)
        out = self._train(flags, "lossy")
        # A child's peak memory starts from its parent's, so this process does not import PyTorch.
        script = Path(__file__).with_name("update_error.py")
        models = [folder / "model" for folder in (self._start, self._exact, out)]
        error = json.loads(subprocess.check_output([sys.executable, script, *models]))
        metrics = read_metrics(out)[0]
        shutil.rmtree(out)
        return 100 * error, metrics


def updates(report: Report, text: Path) -> None:
    rows, figures = [], {}
    for model, (layers, hidden, tp, int8_limit) in MODELS.items():
        # A pipeline of two stages has two cuts, so these put one after every layer but the last.
        cuts = [(front, max(1, layers - 2 * front)) for front in range(1, layers // 2 + 1)]
        splits = [f"{front},{middle},{layers - front - middle}" for front, middle in cuts]
        with scratch() as folder:
            runs = Updates(model, text, folder)
            for wire, limit in (("int8", int8_limit), ("int4", INT4_LIMIT)):
                flags = f"--nproc 2 --pp 2 --activation-wire {wire}"
                found = {split: runs.error(f"{flags} --stage-layers {split}") for split in splits}
                errors = figures[f"{model} {flags}"] = {k: run[0] for k, run in found.items()}
                rows.append(
                    [model, flags, f"{min(errors.values()):.1f} to {max(errors.values()):.1f}"]
                )
                report.at_most(f"{model}, {wire}: worst error, %", max(errors.values()), limit)
            bits = 8 * found[splits[0]][1]["activation_wire_bytes"] / (2 * BATCH * SEQ_LEN * hidden)
            report.at_most(f"{model}, int4: bits per value", bits, INT4_BITS)
            for flags in (
                f"--nproc {tp} --tp {tp} --activation-wire int8",
                f"--nproc {tp} --tp {tp} --activation-wire int4",
                "--nproc 2 --zero 3 --weight-wire int8",
                "--dtype bf16",
            ):
                error = runs.error(flags)[0]
                figures[f"{model} {flags}"] = {"": error}
                rows.append([model, flags, f"{error:.1f}"])
    report.table(f"`{RECIPE}` on {text.name}", ["Model", "Flags", "Error, %"], rows, figures)
