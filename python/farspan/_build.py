"""Loads the C++ extension, which works only with the minor version of PyTorch it was built for."""

import importlib.metadata
from pathlib import Path

_REBUILD = (
    "install Farspan again, from the wheel for that PyTorch or with "
    "`pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps`"
)


def load_extension() -> None:
    """Raises ImportError, with the remedy, unless farspan._core can be used."""
    import torch  # noqa: F401, it loads the libraries that the extension needs

    installed = importlib.metadata.version("torch")
    # The version is read from a file, since merely loading a mismatched extension may crash.
    record = Path(__file__).with_name("_torch_version.txt")
    if not record.exists():
        raise ImportError(
            "Farspan's extension has not been built; run `make build`, or pip install"
        )
    built = record.read_text().strip()
    if built.split(".")[:2] != installed.split(".")[:2]:
        raise ImportError(f"Farspan was built for PyTorch {built}, not {installed}; {_REBUILD}")
    try:
        importlib.import_module("farspan._core")
    except ImportError as error:
        problem = f"Farspan's extension does not load with PyTorch {installed} ({error})"
        raise ImportError(f"{problem}; {_REBUILD}") from None
