"""`farspan doctor`: checks that this machine can train, and says what to do where it cannot."""

import importlib
import importlib.metadata
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from farspan import _core

_NEWEST_TESTED = (2, 16)
_LIBRARIES = ("jinja2", "pyarrow", "huggingface_hub", "transformers")  # the last needs the others
_DRIVER = Path("/dev/nvidiactl")
_RUN_SECONDS = 180
_MODEL = {
    "model_type": "mistral",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": 24,
    "initializer_range": 0.1,
}
_EXACT = 1e-4  # for fp32 sums in another order
_ROUNDED = 2**-4  # the rounding error of fp8, the coarsest format here

_Check = Callable[[], str]


class _CheckError(Exception):
    """Its message names the cause, and then the remedy."""


def _pytorch() -> str:
    text = f"{torch.__version__}, with Python {sys.version.split()[0]}"
    if tuple(map(int, torch.__version__.split(".")[:2])) > _NEWEST_TESTED:
        text += "; Farspan is tested only up to {}.{}".format(*_NEWEST_TESTED)
    if not torch.distributed.is_available() or not torch.distributed.is_gloo_available():
        raise _CheckError(f"{text} has no Gloo; install one of PyTorch's own builds for Linux")
    return text


def _load(library: str) -> str:
    try:
        importlib.import_module(library)
    except Exception as error:
        raise _CheckError(
            f"{library} does not load ({error}); run pip install --force-reinstall {library}"
        ) from error
    return f"{library} {importlib.metadata.version(library)}"


def _libraries() -> str:
    return ", ".join(map(_load, _LIBRARIES))


def _kernels(device: torch.device) -> str:
    if reason := _core.why_no_kernels(device):
        raise _CheckError(f"Farspan is slower here, and has no 8-bit wires, since {reason}")
    _core.check_kernels(device)
    return "the kernels match their plain twins"


def _cpu() -> str:
    bf16 = "with" if _core.has_bf16_instructions() else "without"
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores, {bf16} AVX-512's bf16 instructions; {_kernels(torch.device('cpu'))}"


def _no_gpu() -> str:
    if not _DRIVER.exists():
        return "none, so training runs on the CPU"
    if torch.version.cuda is None:
        raise _CheckError(
            "this machine has an NVIDIA driver, but this PyTorch is for CPUs only; install one "
            "for CUDA, and then Farspan again"
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"none, with CUDA_VISIBLE_DEVICES set to '{visible}'"
    raise _CheckError(
        f"this machine has an NVIDIA driver, but PyTorch for CUDA {torch.version.cuda} finds no "
        "GPU; if nvidia-smi shows an older CUDA, update the driver or install a PyTorch for that"
    )


def _gpu(index: int) -> str:
    facts = torch.cuda.get_device_properties(index)
    text = f"{facts.name}, {facts.total_memory / 1e9:.0f} GB"
    if facts.major < 8:
        text += ", which needs --dtype fp32"
    try:
        return f"{text}; {_kernels(torch.device('cuda', index))}"
    except _CheckError as error:
        raise _CheckError(f"{text}: {error}") from None


def _nccl() -> str:
    if not torch.distributed.is_nccl_available():
        raise _CheckError(
            "this PyTorch has none, so GPUs exchange tensors through the CPU; install one of "
            "PyTorch's own builds for CUDA"
        )
    return ".".join(map(str, torch.cuda.nccl.version()))


class _Runs:
    """Trains a small model on samples of unequal length, as the command does for a user."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._expected: list[float] = []
        (folder / "config.json").write_text(json.dumps(_MODEL))
        generator = random.Random(0)
        rows = [generator.choices(range(256), k=generator.randrange(8, 64)) for _ in range(24)]
        (folder / "rows.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in rows))

    def _train(self, flags: str, remedy: str) -> list[float]:
        """Returns the loss and the gradient norm of each step."""
        out = Path(tempfile.mkdtemp(dir=self._folder))
        command = [sys.executable, "-m", "farspan", "train", "--out", str(out)]
        command += ["--model", str(self._folder), "--data", str(self._folder / "rows.jsonl")]
        command += f"--steps 3 --optimizer sgd --lr 0.1 --timeout 60 {flags}".split()
        # Under a launcher, these runs must not take themselves for its ranks.
        environment = {
            name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")
        }
        environment["FARSPAN_CACHE"] = str(self._folder / "cache")
        try:
            ended = subprocess.run(
                command, env=environment, capture_output=True, timeout=_RUN_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            raise _CheckError(f"`{flags}` did not end in {_RUN_SECONDS} s; {remedy}") from None
        if ended.returncode != 0:
            lines = ended.stderr.decode(errors="replace").strip().splitlines()
            errors = [line for line in lines if line.startswith("farspan: error")] or lines[-1:]
            cause = errors[0] if errors else f"exit status {ended.returncode}"
            raise _CheckError(f"`{flags}` failed ({cause}); {remedy}")
        steps = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        return [float(step[field] or "nan") for step in steps for field in ("loss", "grad_norm")]

    def reference(self) -> str:
        self._expected = self._train("--device cpu", "install Farspan again")
        return f"one rank on the CPU takes the loss to {self._expected[-2]:.4f}"

    def compare(self, flags: str, bound: float, remedy: str) -> str:
        found = self._train(flags, remedy)
        if not self._expected:
            return f"`{flags}` runs, but there is nothing to compare it with"
        errors = [abs(a / b - 1) for a, b in zip(found, self._expected, strict=True)]
        if not all(error < bound for error in errors):
            raise _CheckError(
                f"`{flags}` is off by {max(errors):.1e}, where {bound:.1e} is allowed; do not "
                "train with these flags here, and report this output as a bug"
            )
        return f"`{flags}` is within {max(errors):.1e} of that"


def _checks(folder: Path) -> Iterator[tuple[str, _Check]]:
    yield "PyTorch", _pytorch
    yield "libraries", _libraries
    yield "CPU", _cpu
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not torch.cuda.is_available():
        gpus = []
        yield "GPUs", _no_gpu
    for gpu in gpus:
        yield f"GPU {gpu.index}", partial(_gpu, gpu.index)
    if len(gpus) > 1:
        yield "NCCL", _nccl

    runs = _Runs(folder)
    yield "training", runs.reference
    remedy = (
        "run again with NCCL_DEBUG=WARN, and in a container, give it 1 GB of /dev/shm"
        if len(gpus) > 1
        else "check that processes here may connect to each other on 127.0.0.1"
    )
    split = f"--device {'cuda' if gpus else 'cpu'} --nproc 2 --zero 3"
    yield "ranks", partial(runs.compare, f"{split} --dtype fp32", _EXACT, remedy)
    if all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus):
        wire = "exact" if any(map(_core.why_no_kernels, gpus)) else "8bit"
        yield "bf16", partial(runs.compare, f"{split} --dtype bf16 --wire {wire}", _ROUNDED, remedy)


def run() -> int:
    """Runs every check, whatever the earlier ones found. Returns the exit status."""
    failed = []
    with tempfile.TemporaryDirectory(prefix="farspan-doctor-") as folder:
        for name, check in _checks(Path(folder)):
            try:
                verdict, text = "ok", check()
            except (_CheckError, RuntimeError) as error:
                verdict, text = "FAILED", str(error)
                failed.append(name)
            print(f"{verdict:<8}{name:<11}{text}", flush=True)
    print(f"These checks failed: {', '.join(failed)}." if failed else "This machine can train.")
    return 1 if failed else 0
