"""The suites on speed, bytes and memory, each with its targets."""

from collections.abc import Sequence

from bench.job import SMOLLM2_135M, Job, Trainer, farspan, peer
from bench.measure import Link, compare, run_locally
from bench.report import Report

SLOW = Link(megabits=100)
GIGABIT = Link(megabits=1000)
MB = 1e6


def fastest(report: Report, settings: Sequence[Trainer], job: Job, link: Link) -> Trainer:
    """Tries each of a peer's settings once. The comparison then uses fresh runs of the best."""
    trials = compare(settings, job, link, repeats=1)
    report.timings(f"Choosing a peer's settings at {link.megabits} Mbit/s", trials)
    return min(zip(settings, trials, strict=True), key=lambda pair: pair[1].seconds)[0]


def replicas(report: Report, repeats: int) -> None:
    job = Job()
    trainers = [farspan("--wire exact"), farspan("--grad-wire fp8")]
    for name, flags in (("DDP", "ddp"), ("DDP, fp16 hook", "ddp --half-gradients")):
        settings = [
            peer(f"{name}, {size} MiB buckets", f"{flags} --bucket-mb {size}")
            for size in (1, 5, 25)
        ]
        trainers.append(fastest(report, settings, job, SLOW))
    results = compare(trainers, job, SLOW, repeats)
    report.timings("The bench job at 100 Mbit/s", results)

    _, fp8, _, hooked = results
    report.at_most(f"{fp8.name}: MB a rank a step", fp8.sent_bytes / MB, 14.6)
    report.at_least(f"{fp8.name}: speed over DDP's fp16 hook", hooked.seconds / fp8.seconds, 1.5)


def sharded(report: Report, repeats: int) -> None:
    trainers = [
        farspan("--zero 3"),
        peer("FSDP2", "fsdp2", steady_steps=2),
        farspan("--zero 3 --wire 8bit"),
        peer("FSDP2, bf16 gradients", "fsdp2 --half-gradients", steady_steps=2),
    ]
    results = compare(trainers, Job(), SLOW, repeats)
    report.timings("The bench job at 100 Mbit/s", results)

    exact, fsdp2, narrow, fsdp2_bf16 = results
    for ours, theirs, megabytes, speed in ((exact, fsdp2, 84, 1.5), (narrow, fsdp2_bf16, 22, 4)):
        report.at_most(f"{ours.name}: MB a rank a step", ours.sent_bytes / MB, megabytes)
        ratio = theirs.seconds / ours.seconds
        report.at_least(f"{ours.name}: speed over {theirs.name}", ratio, speed)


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


def memory(report: Report, _repeats: int) -> None:
    ranks = 4
    job = Job(SMOLLM2_135M, batch=ranks, micro_batch=1)
    ours, theirs = farspan("--zero 3"), peer("FSDP2", "fsdp2")
    metrics, our_peaks = run_locally(ours, job, ranks, steps=3)
    _, their_peaks = run_locally(theirs, job, ranks, steps=3)
    state = metrics[-1]["state_bytes"]
    report.table(
        f"SmolLM2-135M's shape on {ranks} ranks, one row each",
        ["Trainer", "Peak resident MB, largest rank", "Lasting state MB"],
        [
            [ours.name, f"{max(our_peaks) / MB:.0f}", f"{state / MB:.0f}"],
            [theirs.name, f"{max(their_peaks) / MB:.0f}", ""],
        ],
        {"peak_bytes": {ours.name: our_peaks, theirs.name: their_peaks}, "state_bytes": state},
    )
    # A weight, its gradient and two moments, in fp32.
    share = 16 * job.model.parameters() / ranks
    gap = 100 * abs(state / share - 1)
    report.at_most(f"Lasting state, % from 16 bytes a parameter / {ranks}", gap, 5)
    report.at_most("Peak resident memory over FSDP2's", max(our_peaks) / max(their_peaks), 1)


def tensor(report: Report, repeats: int) -> None:
    job = Job(batch=8, micro_batch=8)
    settings = [
        peer("DTensor, layers only", "tensor"),
        peer("DTensor, shared inputs", "tensor --shared-inputs"),
        peer("DTensor, shared inputs, loss parallel", "tensor --shared-inputs --loss-parallel"),
        peer("DTensor, sequence and loss parallel", "tensor --sequence-parallel --loss-parallel"),
    ]
    best = fastest(report, settings, job, GIGABIT)
    ours, theirs = compare([farspan("--tp 2"), best], job, GIGABIT, repeats)
    report.timings("The bench job at 1 Gbit/s", [ours, theirs])
    assert GIGABIT.megabits is not None
    transfer_seconds = ours.sent_bytes * 8 / (GIGABIT.megabits * 1e6)
    hidden = 1 - ours.metric("wait_seconds") / transfer_seconds
    report.at_most(f"{ours.name}: MB a rank a step", ours.sent_bytes / MB, 105)
    report.at_least(f"{ours.name}: share of transfer time hidden", hidden, 0.6)
    report.at_least(f"{ours.name}: speed over {theirs.name}", theirs.seconds / ours.seconds, 1.4)

    narrow = compare([farspan("--tp 2 --wire 8bit")], job, SLOW, repeats)
    report.timings("The bench job at 100 Mbit/s", narrow)

    saved = {}
    for ranks in (1, 2, 3):
        metrics, _ = run_locally(farspan(f"--tp {ranks}"), job, ranks, steps=2)
        saved[ranks] = metrics[-1]["activation_bytes"]
    rows = [[str(ranks), f"{size / MB:.1f}"] for ranks, size in saved.items()]
    report.table("Saved activations", ["--tp", "MB a rank"], rows, saved)
    for ranks in (2, 3):
        ratio = saved[ranks] / saved[1]
        report.at_most(f"--tp {ranks}: saved activations over one rank's", ratio, 1.1 / ranks)
