"""The suites on bytes between hosts, on memory, and on the step itself."""

from dataclasses import replace

from bench.job import SMOLLM2_135M, Job, farspan, peer
from bench.links import matmul_gflops
from bench.measure import Link, compare, run_locally
from bench.report import Report

MB = 1e6


def hosts(report: Report, _repeats: int) -> None:
    """One run of each is enough, since only the bytes count."""
    trainers = [farspan("--zero 3 --wire 8bit"), farspan("--zero 0 --grad-wire fp8")]
    ones = compare(trainers, Job(batch=8), Link(None, ranks_per_host=1), repeats=1)
    report.timings("2 hosts of 1 rank, open link", ones)
    twos = compare(trainers, Job(batch=16), Link(None, ranks_per_host=2), repeats=1)
    report.timings("2 hosts of 2 ranks that share a core, open link", twos)
    for one, two in zip(ones, twos, strict=True):
        ratio = two.sent_bytes / one.sent_bytes
        report.at_most(f"{one.name}: bytes between hosts, 2 ranks each over 1", ratio, 1.1)


def engines(report: Report, repeats: int) -> None:
    flags = "--zero 3 --wire 8bit --engine"
    trainers = [farspan(f"{flags} native"), farspan(f"{flags} transformers")]
    for link in (Link(100), Link(None)):
        native, hosted = results = compare(trainers, Job(), link, repeats)
        report.timings(f"The bench job, {link.name}", results)
        if link.megabits:
            report.at_least("Speed over the native engine's", native.seconds / hosted.seconds, 0.85)
            report.at_most(
                "Bytes over the native engine's", hosted.sent_bytes / native.sent_bytes, 1.01
            )


def memory(report: Report, _repeats: int) -> None:
    ranks = 4
    job = Job(SMOLLM2_135M, batch=ranks, micro_batch=1)
    ours, theirs = farspan("--zero 3"), peer("FSDP2", "fsdp2")
    metrics, our_peaks = run_locally(ours, job, ranks, steps=3)
    _, their_peaks = run_locally(theirs, job, ranks, steps=3)
    state = metrics[-1]["state_bytes"]
    report.table(
        f"SmolLM2-135M's shape on {ranks} ranks, one sample each",
        ["Trainer", "Peak resident MB, largest rank", "Persistent state MB"],
        [
            [ours.name, f"{max(our_peaks) / MB:.0f}", f"{state / MB:.0f}"],
            [theirs.name, f"{max(their_peaks) / MB:.0f}", ""],
        ],
        {"peak_bytes": {ours.name: our_peaks, theirs.name: their_peaks}, "state_bytes": state},
    )
    # A weight, its gradient and AdamW's two moments, in fp32.
    share = 16 * job.model.parameters() / ranks
    gap = 100 * abs(state / share - 1)
    report.at_most(f"Persistent state, % from 16 bytes per parameter / {ranks}", gap, 5)
    report.at_most("Peak resident memory over FSDP2's", max(our_peaks) / max(their_peaks), 1)

    saved = {}
    for tp in (1, 2, 3):
        metrics, _ = run_locally(farspan(f"--tp {tp}"), Job(micro_batch=8), tp, steps=1)
        saved[tp] = metrics[-1]["activation_bytes"]
    rows = [[str(tp), f"{size / MB:.1f}"] for tp, size in saved.items()]
    report.table("Saved activations of the bench job", ["--tp", "MB per rank"], rows, saved)
    for tp in (2, 3):
        report.at_most(
            f"--tp {tp}: saved activations over one rank's", saved[tp] / saved[1], 1.1 / tp
        )


def step(report: Report, repeats: int) -> None:
    """Replicas on an open link, where only compute counts."""
    job, link = Job(), Link(None)
    trainers = [farspan("--zero 0"), farspan("--zero 0", aten=True), peer("DDP", "ddp", 2)]
    compiled = peer("DDP, torch.compile", "ddp --compile", 3)
    *ours, eager, fused = results = compare([*trainers, compiled], job, link, repeats)
    report.timings("The bench job", results)
    for result, aten in zip(ours, (False, True), strict=True):
        report.at_least(f"{result.name}: speed over DDP", eager.seconds / result.seconds, 1.15)
        report.at_least(
            f"{result.name}: speed over torch.compile", fused.seconds / result.seconds, 1
        )
        gflops, reached = matmul_gflops(aten=aten), job.flops() / 2 / result.seconds / 1e9
        report.at_least(
            f"{result.name}: share of its matmul's {gflops:.0f} GFLOP/s", reached / gflops, 0.85
        )

    large, long = replace(job, model=SMOLLM2_135M), Job(batch=2, micro_batch=1, positions=2048)
    for name, other in (("SmolLM2-135M's shape", large), ("Samples of 2048 tokens", long)):
        *scaled, eager = results = compare(trainers, other, link, repeats=1)
        report.timings(name, results)
        for result in scaled:
            report.at_least(
                f"{name}, {result.name}: speed over DDP", eager.seconds / result.seconds, 1.15
            )
        if other is large:
            growth = (
                scaled[0].seconds / ours[0].seconds,
                scaled[0].metric("peak_bytes") / ours[0].metric("peak_bytes"),
            )
            report.at_most(f"{name}: growth of time", growth[0], large.flops() / job.flops())
            report.at_most(
                f"{name}: growth of tensor memory",
                growth[1],
                large.model.parameters() / job.model.parameters(),
            )


def bf16(report: Report, repeats: int) -> None:
    """As `step`, against DDP under autocast."""
    trainers = [
        farspan("--zero 0 --dtype bf16"),
        peer("DDP, autocast", "ddp --autocast", 2),
        peer("DDP, autocast, torch.compile", "ddp --autocast --compile", 3),
    ]
    for name, job in (("The bench job", Job()), ("SmolLM2-135M's shape", Job(SMOLLM2_135M))):
        ours, *theirs = results = compare(trainers, job, Link(None), repeats)
        report.timings(name, results)
        best = min(result.seconds for result in theirs)
        report.at_least(f"{name}: speed over the faster DDP", best / ours.seconds, 1.4)
