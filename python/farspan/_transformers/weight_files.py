"""The safetensors files of a model's folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME


class WeightFiles:
    def __init__(self, folder: Path) -> None:
        self.paths: dict[str, Path] = {}  # by stored key
        for path in _weight_files(folder):
            with _opened(path) as file:
                self.paths |= dict.fromkeys(file.keys(), path)

    def read(self, key: str) -> Tensor:
        """The file is mapped, so only the values that are used get read and take memory."""
        with _opened(self.paths[key]) as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor


def _weight_files(folder: Path) -> list[Path]:
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        return [folder / SAFE_WEIGHTS_NAME]
    if not index.is_file():
        raise ValueError(
            f"{folder} is not a folder with {SAFE_WEIGHTS_NAME} or {SAFE_WEIGHTS_INDEX_NAME}; "
            "for a model on the hub, pass the result of huggingface_hub.snapshot_download"
        )
    try:
        return sorted(
            {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not JSON with a weight_map of file names ({error})") from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ValueError(f"cannot read {path} ({error}); copy or download it again") from None
