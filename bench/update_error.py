"""Prints the distance between two trained models, as a share of how far the first has moved."""

import argparse
import math
from pathlib import Path

from safetensors.torch import load_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs=3, help="the start, the exact and the lossy")
    start, exact, lossy = (
        load_file(folder / "model.safetensors") for folder in parser.parse_args().models
    )
    error, update = (
        math.hypot(*((other[name] - exact[name]).double().norm().item() for name in exact))
        for other in (lossy, start)
    )
    print(error / update)


if __name__ == "__main__":
    main()
