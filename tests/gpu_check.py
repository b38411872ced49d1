"""Compares training on a GPU with one CPU rank, which the other tests compare with transformers.

It needs only PyTorch. The figures for transformers are left out if that is not installed.
"""

import argparse
import math
import os
import sys
import tempfile
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import farspan
import gpu_speed
from files import column, random_rows, write_config, write_rows
from processes import FARSPAN, Process, flags, free_port, run, run_ranks, train, train_command

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "initializer_range": 0.1,
}
FAMILIES = {
    "llama": SMALL | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": SMALL
    | {
        "model_type": "qwen3",
        "num_key_value_heads": 2,
        "head_dim": 32,
        "use_sliding_window": True,
        "sliding_window": 8,
        "max_window_layers": 1,
    },
    "gpt2": SMALL | {"model_type": "gpt2"},
}
STEPS = {"steps": 3, "batch": 4, "optimizer": "sgd", "lr": 0.1, "lr_schedule": "constant"}
EXACT_TOLERANCE = 1e-4  # for fp32 sums in another order
QUANTIZED_TOLERANCE = 2**-4  # the rounding error of fp8, the coarsest format here


class Checker:
    def __init__(self, folder, device):
        self.folder, self.device, self.failed, self.runs = folder, device, False, 0
        self.data = write_rows(folder / "rows.jsonl", random_rows(24))

    def report(self, name, description, check):
        start = time.monotonic()
        try:
            result = check()
        except Exception as error:
            self.failed, result = True, f"FAILED: {error}"
        heading = f"{name:<14}{description:<44}{time.monotonic() - start:4.0f} s  "
        print(heading + result.strip().replace("\n", "\n" + len(heading) * " "), flush=True)

    def new_out(self):
        self.runs += 1
        return self.folder / f"out-{self.runs}"

    def across_sites(self, job):
        keys, address = self.new_out(), f"127.0.0.1:{free_port()}"
        run([*FARSPAN, "keygen", "--out", keys])
        cloud_flags = flags(
            listen=address, key=keys / "cloud.pem", model=job["model"], out=keys / "cloud"
        )
        with Process(
            [*FARSPAN, "cloud", *cloud_flags, *flags(device=self.device, dtype=job["dtype"])]
        ) as cloud:
            train(**job, cloud=address, key=keys / "edge.pem")
            cloud.finish()

    def resumed(self, job):
        train(**job | {"steps": 2})  # so that the last step comes from a checkpoint
        train(**job)

    def on_nccl(self, job):
        """NCCL lets two ranks share a GPU only if it takes them for two hosts."""
        shares = self.device == "cuda" and torch.cuda.device_count() == 1
        hosts = [["env", f"NCCL_HOSTID=host-{rank}"] if shares else [] for rank in (0, 1)]
        output = run_ranks([[*host, *train_command(**job, timeout=60)] for host in hosts])
        assert "use no NCCL" not in output, output

    def parity(self, family, bound, training=None, how=resumed, **layout):
        training = training or {}
        job = (
            STEPS
            | {"model": write_config(self.folder / family, **FAMILIES[family]), "data": self.data}
            | training
        )
        expected = self.folder / "-".join(["expected", family, *flags(**training)])
        if not expected.exists():
            train(**job, out=expected, device="cpu")
        job |= {"out": self.new_out(), "device": self.device, "dtype": "fp32"} | layout
        how(self, job)
        pairs = (
            zip(column(job["out"], field), column(expected, field), strict=True)
            for field in ("loss", "grad_norm")
        )
        error = max(abs(ours / theirs - 1) for pair in pairs for ours, theirs in pair)
        assert error < bound, f"off by {error:.1e}"
        return f"within {error:.1e}"

    def generation(self):
        model = write_config(self.folder / "qwen3", **FAMILIES["qwen3"])
        command = [
            *FARSPAN,
            "generate",
            *flags(model=model, prompt="1 + 2", max_tokens=16, dtype="fp32"),
        ]
        assert run([*command, "--device", self.device]) == run([*command, "--device", "cpu"])
        return "the same text"

    def library(self):
        """With one rank, NCCL's collectives run although there is nobody to send to."""
        from farspan import _backends, _core

        device = torch.device(self.device, 0) if self.device == "cuda" else torch.device("cpu")
        model = farspan.shard(torch.nn.Linear(64, 64).to(device))
        model(torch.ones(64, device=device)).sum().backward()
        assert abs(farspan.clip_grad_norm_(model, 1) - math.sqrt(64 * 65)) < 1e-3
        place = (dist.HashStore(), 0, 1, timedelta(minutes=1))
        on_gpu = self.device == "cuda"
        backend = (
            _backends.connect_nccl(*place, device) if on_gpu else dist.ProcessGroupGloo(*place)
        )
        assert _core.is_nccl(backend) == on_gpu
        communicator = _core.Communicator(backend, device, None)
        values = torch.randn(128, 128, device=device)
        assert communicator.all_gather(values, "exact").equal(values)
        assert communicator.reduce_scatter(values, "exact").equal(values)
        if on_gpu:  # a tensor-parallel rank with no tokens makes such a call
            nothing = torch.empty(0, dtype=torch.uint8, device=device)
            backend.alltoall_base(nothing, nothing, [0], [0]).wait()
            backend.shutdown()
        return f"right on {backend.name()}"

    def doctor(self):
        return run([*FARSPAN, "doctor"]).splitlines()[-1]


def rows_of(checker, codecs):
    """The description and the check of each row, by name."""
    on_gpu = checker.device == "cuda"
    has_kernels = codecs is not None and codecs.exists()
    narrow = {"grad_wire": "bf16", "activation_wire": "bf16"}
    wires = {"wire": "8bit"} if has_kernels or not on_gpu else narrow

    def exact(family, training=None, **layout):
        return partial(checker.parity, family, EXACT_TOLERANCE, training, **layout)

    def rounded(family, training=None, **layout):
        return partial(checker.parity, family, QUANTIZED_TOLERANCE, training, **layout)

    def speed(*, ragged):
        return lambda: gpu_speed.compare(checker.new_out(), checker.device, ragged=ragged)

    rows = {
        "fp32": ("one rank", exact("llama")),
        "bf16": (
            "one rank, AdamW",
            rounded("llama", {"optimizer": "adamw", "lr": 1e-3}, dtype="bf16"),
        ),
        "ragged": ("bf16, ragged samples, sliding window", rounded("qwen3", dtype="bf16")),
        "zero": ("ZeRO-3, recomputed", exact("qwen3", nproc=2, zero=3, recompute=True)),
        "tp": ("tp 2, LoRA, dropout", exact("gpt2", {"lora_rank": 2}, nproc=2, tp=2)),
        "quantized": (
            "ZeRO-3 and tp 2, bf16",
            rounded("llama", **wires, nproc=4, tp=2, zero=3, dtype="bf16"),
        ),
        "nccl": ("replicas", exact("llama", how=Checker.on_nccl)),
        "nccl-zero": ("ZeRO-3", exact("llama", how=Checker.on_nccl, zero=3)),
        "nccl-tp": (
            "tp 2, bf16, quantized",
            rounded("llama", how=Checker.on_nccl, tp=2, dtype="bf16", **wires),
        ),
        "pp": ("pp 2", exact("llama", nproc=2, pp=2)),
        "sites": ("edge and cloud", exact("llama", how=Checker.across_sites)),
        "cpu-edge": (
            "edge on the CPU, quantized",
            rounded("llama", how=Checker.across_sites, device="cpu", **wires),
        ),
        "generation": ("against the CPU's text", checker.generation),
        "library": ("one rank", checker.library),
        "doctor": ("farspan doctor", checker.doctor),
        "speed": ("tokens/s in bf16, equal samples", speed(ragged=False)),
        "speed-ragged": ("tokens/s in bf16, ragged samples", speed(ragged=True)),
    }
    if has_kernels or not on_gpu:
        adamw, qlora = {"optimizer": "adamw", "lr": 1e-3}, {"lora_rank": 2, "quantize": "nf4"}
        rows["state"] = (
            "8-bit state, ZeRO-2, bf16",
            rounded("llama", adamw, state="8bit", nproc=2, zero=2, dtype="bf16"),
        )
        rows["qlora"] = ("nf4, ZeRO-3", exact("llama", qlora, nproc=2, zero=3))
    if on_gpu and has_kernels:
        rows["codecs"] = ("against a plain copy", partial(run, [codecs]))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="the rows to run (default: all)")
    parser.add_argument("--list", action="store_true", help="only name the rows")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--codecs", type=Path, help="the program that times the kernels")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FARSPAN_CACHE"] = folder
        checker = Checker(Path(folder), args.device)
        rows = rows_of(checker, args.codecs)
        if unknown := [name for name in args.rows if name not in rows]:
            parser.error(f"there is no row {unknown[0]}; choose from {', '.join(rows)}")
        if args.list:
            print("\n".join(f"{name:<14}{description}" for name, (description, _) in rows.items()))
            return 0
        where = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
        print(f"PyTorch {torch.__version__} on {where}", flush=True)
        for name in args.rows or rows:
            checker.report(name, *rows[name])
    return int(checker.failed)


if __name__ == "__main__":
    sys.exit(main())
