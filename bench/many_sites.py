"""Two sites with different data, at 20 Mbit/s and 100 ms: exact steps, and local steps."""

import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench.hosts import two_hosts
from bench.job import BENCH_MODEL, LEARNING_RATE
from bench.measure import MAX_STEPS, Result, Run, announce, read_metrics, scratch, time_steps
from bench.quality import MODEL
from bench.ranks import Rank
from bench.relay import Relay
from bench.report import Report
from bench.sites import start_pinned
from bench.stars import (
    FAR,
    OPEN,
    SITES,
    Distance,
    free_port,
    loss_on,
    name_of,
    read_texts,
    start_star,
    time_between,
    write_rows,
)

LORA = "--lora-rank 8 --adapter-only"
STEPS, BATCH, POSITIONS = 60, 4, 256  # of the bench job, at each site
SYNC_EVERY = 10
FEDAVG_EVERY = 15  # a round takes it 45 s on the link
TUNED = "--steps 60 --lr 1e-3 --warmup 5"
OUTER_SETTINGS = ((1, 0), (1, 0.5), (0.7, 0.9))


def deal(
    data: Path, folder: Path, encode: Callable[[str], list[int]], positions: int, held_out: int
) -> dict[str, list[list[int]]]:
    """Writes each site's rows, and held-out.jsonl with the last ones of both."""
    rows = {}
    for site, text in read_texts(data).items():
        ids = encode(text[:600_000])
        rows[site] = [ids[i : i + positions + 1] for i in range(0, len(ids) - positions, positions)]
        write_rows(folder / f"{site}.jsonl", rows[site][:-held_out])
    write_rows(folder / "held-out.jsonl", [row for own in rows.values() for row in own[-held_out:]])
    return rows


def deal_for_smol(data: Path, folder: Path, positions: int) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    deal(data, folder, lambda text: tokenizer(text, verbose=False).input_ids, positions, 12)


def time_lora(data: Path, flags: str, batch: int, link: Distance) -> Run:
    flags = f"{LORA} --steps {MAX_STEPS} {flags}"
    with (
        scratch() as folder,
        start_star(folder, MODEL, data, flags, f"--batch {batch}", link) as (ranks, relay),
    ):
        return time_steps(ranks, folder / "out", relay.sent_bytes, 1, 3)


def exact_steps(report: Report, text: Path) -> None:
    with scratch() as data:
        deal_for_smol(text.parent, data, POSITIONS)
        for batch, wires in ((8, ["exact"]), (4, ["exact", "fp8"])):
            settings = [("exact", OPEN), *((wire, FAR) for wire in wires)]
            results = [Result(f"{wire}, {name_of(link)}", []) for wire, link in settings]
            for (wire, link), result in list(zip(settings, results, strict=True)) * 2:
                announce(result.name)
                result.runs.append(time_lora(data, f"--grad-wire {wire}", batch, link))
            report.timings(f"LoRA on {MODEL}, {batch} x {POSITIONS} tokens per site", results)
            for result in results[1:]:
                what = f"--batch {batch}, {result.name}: share of the open link's speed"
                report.at_least(what, results[0].seconds / result.seconds, 0.9)


def local_quality(report: Report, text: Path) -> None:
    outers = [f"--outer-lr {rate} --outer-momentum {beta}" for rate, beta in OUTER_SETTINGS]
    losses = {}
    with scratch() as data:
        deal_for_smol(text.parent, data, POSITIONS // 2)
        before = loss_on(data / "held-out.jsonl", MODEL)
        for flags in ("--grad-wire exact", *(f"--sync-every 10 {outer}" for outer in outers)):
            announce(flags)
            job, link = f"{LORA} {TUNED} {flags}", FAR if "--sync-every" in flags else OPEN
            with (
                scratch() as folder,
                start_star(folder, MODEL, data, job, "--batch 2 --adapter-only", link) as (
                    ranks,
                    _,
                ),
            ):
                time_between(ranks, folder / "out", 10, 20)
                losses[flags] = loss_on(data / "held-out.jsonl", folder / "out" / "adapter")
            announce(f"ended at {losses[flags]}")
    exact = losses["--grad-wire exact"]
    gaps = {flags: 100 * (loss / exact - 1) for flags, loss in losses.items()}
    report.table(
        f"LoRA on {MODEL} with `{TUNED}`; the held-out loss starts at {before:.4f}",
        ["Flags", "Held-out loss", "Difference from exact"],
        [[flags, f"{loss:.4f}", f"{gaps[flags]:+.2f}%"] for flags, loss in losses.items()],
        losses,
    )
    report.at_most("The default: held-out loss, % above exact", list(gaps.values())[2], 1)


class BenchJob:
    """The bench job on real text, from the same first weights. A run gives seconds and loss."""

    def __init__(self, data: Path, folder: Path) -> None:
        import torch
        from tokenizers import ByteLevelBPETokenizer
        from transformers import LlamaConfig, LlamaForCausalLM

        tokenizer = ByteLevelBPETokenizer()
        texts = read_texts(data).values()
        tokenizer.train_from_iterator(texts, BENCH_MODEL.vocab_size, show_progress=False)
        rows = deal(data, folder, lambda text: tokenizer.encode(text).ids, POSITIONS, 16)
        starts = range(0, STEPS * BATCH, BATCH)
        pooled = [row for i in starts for site in SITES for row in rows[site][i : i + BATCH]]
        write_rows(folder / "pooled.jsonl", pooled)
        torch.manual_seed(0)
        model: torch.nn.Module = LlamaForCausalLM(LlamaConfig.from_dict(BENCH_MODEL.config()))
        model.save_pretrained(folder / "model")  # type: ignore[operator]
        self.folder = folder
        self.flags = f"--steps {STEPS} --lr {LEARNING_RATE} --clip 1"

    def judge(self, seconds: float, out: Path) -> tuple[float, float]:
        loss = loss_on(self.folder / "held-out.jsonl", out / "model")
        announce(f"ended with {seconds:.2f} s per step, at {loss}")
        return seconds, loss

    def farspan(self, flags: str, link: Distance) -> tuple[float, float]:
        flags = f"{self.flags} --lr-schedule constant --weight-decay 0.01 {flags}"
        model = str(self.folder / "model")
        with (
            scratch() as folder,
            start_star(folder, model, self.folder, flags, f"--batch {BATCH}", link) as (ranks, _),
        ):
            first, last = SYNC_EVERY, STEPS - SYNC_EVERY
            seconds = time_between(ranks, folder / "out", first, last)
            # A site that was called early has taken fewer steps, and that is no gain in speed.
            lines = [line for line in read_metrics(folder / "out") if first < line["step"] <= last]
            due = (last - first) * len(SITES) * BATCH * POSITIONS
            return self.judge(seconds * due / sum(line["tokens"] for line in lines), folder / "out")

    def power_sgd(self, rank: int) -> tuple[float, float]:
        """Gloo cannot go through a relay, so its link has the bandwidth and no latency."""
        with scratch() as folder, two_hosts(FAR[0]) as hosts:
            files = f"--model {self.folder}/model --data {self.folder}/pooled.jsonl --out {folder}"
            sizes = f"--batch {2 * BATCH} --micro-batch {BATCH} --seq-len {POSITIONS + 1}"
            # With several buckets, its collectives on Gloo can come in different orders.
            flags = (
                f"ddp --power-rank {rank} --bucket-mb 100 --fine-tune {files} {sizes} {self.flags}"
            )
            command = [sys.executable, "-m", "bench.peers", *flags.split()]
            with hosts.start(command, folder, pin=True) as ranks:
                return self.judge(time_between(ranks, folder, SYNC_EVERY, STEPS - 1), folder)

    def fedavg(self) -> tuple[float, float]:
        os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
        with scratch() as folder, ExitStack() as stack:
            port = free_port()
            ranks: list[Rank] = []

            def start(role: str, own_port: int, core: int | None) -> None:
                flags = f"{role} {self.folder} {folder} --port {own_port} {self.flags}"
                flags += f" --batch {BATCH} --local-steps {FEDAVG_EVERY}"
                command = [sys.executable, "-m", "bench.flower_peer", *flags.split()]
                ranks.append(
                    stack.enter_context(start_pinned(command, core, folder / f"{role}.log"))
                )

            start("server", port, None)
            for core, site in enumerate(SITES):
                start(site, stack.enter_context(Relay(port, *FAR)).port, core)
            return self.judge(time_between(ranks, folder, FEDAVG_EVERY, STEPS), folder)


def local_steps(report: Report, text: Path) -> None:
    local = f"--sync-every {SYNC_EVERY}"
    near, far = (f"farspan {local}, {name_of(link)}" for link in (OPEN, FAR))
    with scratch() as folder:
        job = BenchJob(text.parent, folder)
        runs: dict[str, Callable[[], tuple[float, float]]] = {
            "farspan, exact at every step, open": lambda: job.farspan("", OPEN),
            near: lambda: job.farspan(local, OPEN),
            far: lambda: job.farspan(local, FAR),
        }
        for rank in (1, 4, 16):
            runs[f"DDP with PowerSGD of rank {rank}, 20 Mbit/s"] = partial(job.power_sgd, rank)
        if importlib.util.find_spec("flwr"):
            runs[f"Flower's FedAvg every {FEDAVG_EVERY} steps, {name_of(FAR)}"] = job.fedavg
        else:
            print("flwr is not installed, so Flower is left out.\n")
        results = {}
        for name, run in runs.items():
            announce(name)
            results[name] = run()
    report.table(
        f"The bench job for {STEPS} steps, on a different text at each site",
        ["Trainer", "Seconds per step", "Held-out loss"],
        [[name, f"{seconds:.2f}", f"{loss:.4f}"] for name, (seconds, loss) in results.items()],
        results,
    )
    seconds, loss = results[far]
    report.at_least(f"{far}: share of the open link's speed", results[near][0] / seconds, 0.9)
    peers = [result for name, result in results.items() if "PowerSGD" in name]
    report.at_most("Its seconds, over PowerSGD's least", seconds / min(p[0] for p in peers), 1)
    report.at_most("Its held-out loss, over PowerSGD's least", loss / min(p[1] for p in peers), 1)
