"""The suites on users' own scripts: TRL's SFTTrainer, and models on the meta device."""

import json
import subprocess
import sys

from bench.job import ONE_BILLION, Job, Trainer
from bench.measure import TIMEOUT_SECONDS, Link, announce, compare, scratch
from bench.ranks import start_local, wait
from bench.report import Report

MB = 1e6


def script(name: str, flags: str) -> Trainer:
    return Trainer(name, (sys.executable, "-m", "bench.sft_script"), tuple(flags.split()), 2)


def sft(report: Report, repeats: int) -> None:
    ours = script('`shard_trainer(zero=3, wire="8bit")`', "farspan --wire 8bit")
    fsdp = [
        script("FSDP2", "fsdp2"),
        script("FSDP2, bf16 gradients", "fsdp2 --half-gradients"),
        script("FSDP2, bf16 gradients and weights", "fsdp2 --half-gradients --half-weights"),
    ]
    others = [
        script('`shard_trainer(zero=2, wire="8bit")`', "farspan --zero 2 --wire 8bit"),
        script("FSDP2 without resharding, bf16 gradients", "fsdp2 --zero 2 --half-gradients"),
        script(
            "FSDP2 without resharding, bf16 gradients and weights",
            "fsdp2 --zero 2 --half-gradients --half-weights",
        ),
        script("`shard_trainer(zero=3)`", "farspan"),
        script("DDP", "ddp"),
    ]
    link = Link(100)
    results = compare([ours, *fsdp, *others], Job(), link, repeats)
    report.timings(f"SFTTrainer on the bench job, {link.name}", results)
    for theirs in results[1 : 1 + len(fsdp)]:
        report.at_least(f"Speed over {theirs.name}", theirs.seconds / results[0].seconds, 4)


def meta(report: Report, _repeats: int) -> None:
    ranks, whole = 4, 4 * ONE_BILLION.parameters()
    ways = {
        "loaded": "`from_pretrained`, then `shard`",
        "folder": "`init=folder`",
        "new": "`init=function`",
        "lora": "`init=folder`, with LoRA",
    }
    peaks = {}
    with scratch() as folder:
        (folder / "config.json").write_text(json.dumps(ONE_BILLION.config()))
        # In a process of its own, since a child's peak starts at its parent's.
        save = "import sys, transformers as t; c = t.LlamaConfig.from_pretrained(sys.argv[1]); "
        save += "t.LlamaForCausalLM(c).save_pretrained(sys.argv[1])"
        subprocess.run([sys.executable, "-c", save, folder], check=True)
        for way, name in ways.items():
            announce(name)
            command = [sys.executable, "-m", "bench.loading_script", way, str(folder)]
            with start_local(command, folder, ranks) as started:
                wait(started, TIMEOUT_SECONDS)
            by_rank = [json.loads(path.read_text()) for path in folder.glob("peaks-*.json")]
            peaks[name] = [max(column) for column in zip(*by_rank, strict=True)]
    report.table(
        f"Peak resident MB of the largest of {ranks} ranks; the model has {whole / MB:.0f} MB",
        ["", "After the imports", "After `shard`", "After backward"],
        [[name, *(f"{peak / MB:.0f}" for peak in row)] for name, row in peaks.items()],
        peaks,
    )
    for name in list(peaks)[1:]:
        report.at_most(f"{name}: peak after shard over the whole model", peaks[name][1] / whole, 1)
