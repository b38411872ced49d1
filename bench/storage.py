"""What `--state 8bit` and `--quantize` save in memory, and what they cost in time."""

import os

from bench.job import ONE_BILLION, SMOLLM2_135M, Job, farspan
from bench.measure import Link, compare, run_locally
from bench.report import Report

MB = 1e6
LORA = "--lora-rank 16"
# Each of these goes with the flags that it is compared with.
SAVINGS = (
    ("--state 8bit", ""),
    (f"{LORA} --quantize int8", LORA),
    (f"{LORA} --quantize nf4", LORA),
)


def footprint(report: Report, _repeats: int) -> None:
    """Whole runs on one rank: loading, two steps, the checkpoint and the export."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name, model in (("SmolLM2-135M's shape", SMOLLM2_135M), ("1 B parameters", ONE_BILLION)):
        if 20 * model.parameters() > machine:
            print(f"{name} is left out, since exact state does not fit in this machine.\n")
            continue
        job = Job(model, batch=1, micro_batch=1, positions=128)
        figures: dict[str, tuple[float, float]] = {}
        for flags in dict.fromkeys(flags for pair in SAVINGS for flags in reversed(pair)):
            metrics, peaks = run_locally(farspan(f"--dtype bf16 {flags}"), job, ranks=1, steps=2)
            figures[flags] = (metrics[-1]["state_bytes"], peaks[0])
        report.table(
            f"{name}: {model.parameters() / MB:.0f} M, in bf16, on {job.positions} tokens",
            ["Flags", "Persistent MB", "Bytes per parameter", "Peak resident MB"],
            [
                [
                    flags,
                    f"{state / MB:.0f}",
                    f"{state / model.parameters():.2f}",
                    f"{peak / MB:.0f}",
                ]
                for flags, (state, peak) in figures.items()
            ],
            figures,
        )
        compact = figures["--state 8bit"][0] / model.parameters()
        report.at_most(f"{name}: bytes per parameter with --state 8bit", compact, 6.3)
        saved = (figures[LORA][0] - figures[f"{LORA} --quantize nf4"][0]) / model.layer_matrices()
        report.at_most(f"{name}: bytes per value of the layers' matrices in nf4", 2 - saved, 0.57)
        for flags, without in SAVINGS:
            state, peak = (a - b for a, b in zip(figures[without], figures[flags], strict=True))
            report.at_least(
                f"{name}, {flags}: fall of the peak over that promised", peak / state, 0.9
            )


def storage(report: Report, repeats: int) -> None:
    """Each is timed beside the same job without it, on two hosts with an open link."""
    states = ["", "--state 8bit"]
    for name, job, flags in (
        ("The bench job", Job(), [*states, LORA, f"{LORA} --quantize nf4"]),
        ("SmolLM2-135M's shape", Job(SMOLLM2_135M), states),
    ):
        trainers = [farspan(f"--dtype bf16 --zero 2 {one}".strip()) for one in flags]
        results = compare(trainers, job, Link(None), repeats)
        report.timings(name, results)
        ratio = results[1].seconds / results[0].seconds
        report.at_most(f"{name}: time with --state 8bit over exact", ratio, 1.05)
