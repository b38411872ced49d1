"""What the command line asks of Python's libraries; see Host in src/frontends/cli/host.h."""

import os
import sys
from datetime import timedelta
from types import ModuleType
from typing import Any, cast

import torch
import torch.distributed as dist

from farspan import _backends
from farspan._data import csv_table, tables

# With the kernels package, transformers fetches code from the hub and runs it. For some models it
# does so on import, whatever the variable says.
os.environ["USE_HUB_KERNELS"] = "0"
sys.modules.setdefault("kernels", cast(ModuleType, None))


def launch(ranks: int, restarts: int) -> int:
    from farspan import _launcher

    return _launcher.launch(ranks, restarts)


def make_gloo(store: dist.Store, rank: int, size: int, address: str, timeout: int) -> object:
    gloo: Any = dist.ProcessGroupGloo  # its stub lacks _Options
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._threads = 1  # a group runs one collective at a time
    options._timeout = timedelta(seconds=timeout)
    return gloo(store, rank, size, options)


def has_nccl() -> bool:
    return dist.is_nccl_available()


def identify_gpu(index: int) -> str:
    return _backends.identify_gpu(index)


def make_nccl(
    store: dist.Store, rank: int, size: int, interface: str, timeout: int, gpu: int
) -> object:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # The watchdog does the work of these monitors, whose traffic it would have to tell apart.
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")
    device = torch.device("cuda", gpu)
    return _backends.connect_nccl(store, rank, size, timedelta(seconds=timeout), device)


def run_doctor() -> int:
    from farspan import _doctor

    return _doctor.run()


def fetch_model(name: bytes, revision: bytes, patterns: list[str]) -> bytes:
    import huggingface_hub
    import huggingface_hub.utils  # the package does not load it on its own

    repository, wanted = os.fsdecode(name), os.fsdecode(revision) or None
    has_weights = any(pattern.endswith(".safetensors") for pattern in patterns)
    if has_weights and os.isatty(2) and "RANK" not in os.environ:
        huggingface_hub.utils.enable_progress_bars()
    else:
        huggingface_hub.utils.disable_progress_bars()
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=wanted, allow_patterns=patterns
        )
    except Exception as error:
        cause = " ".join(str(error).split("\n\n")[0].split())
        what = f"its revision {wanted}" if wanted else "it"
        raise OSError(
            f"{repository} is not a folder here, and the hub did not give {what} ({cause}); "
            "check the name, and for a gated model set HF_TOKEN"
        ) from error
    return os.fsencode(folder)


def fetch_dataset(name: str, split: str) -> list[bytes]:
    from farspan._data import hub

    return hub.fetch_dataset(name, split)


def load_tokenizer(name: str, files: dict[str, bytes]) -> object:
    from farspan._data import tokenizer

    return tokenizer.Tokenizer(name, files)


def adopt_template(
    name: str, files: dict[str, bytes], source_name: str, source_files: dict[str, bytes]
) -> tuple[dict[str, str], int, list[str]]:
    from farspan._data import template_change

    return template_change.adopt_template(name, files, source_name, source_files)


def read_model(config: bytes, file: str, shapes: dict[str, list[int]]) -> object:
    from farspan._transformers import model

    return model.Model(config, file, shapes)


def open_images(name: str, files: dict[str, bytes]) -> object:
    from farspan._data import image_loader, processor

    return image_loader.Loader(processor.Processor(name, files))


def open_csv(file: bytes, fields: tables.FieldNames, reader: csv_table.LineReader) -> object:
    return csv_table.CsvTable(file, fields, reader)


def open_parquet(file: bytes, fields: tables.FieldNames) -> object:
    return tables.ParquetTable(file, fields)


def open_arrow(file: bytes, fields: tables.FieldNames) -> object:
    return tables.ArrowTable(file, fields)


def open_tensorboard(folder: bytes, first_step: int) -> object:
    try:
        from farspan import _board
    except ImportError:
        return None
    return _board.Board(os.fsdecode(folder), first_step).add
