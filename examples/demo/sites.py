"""The data and the final check of `make demo-sites`.

sites.py deal FOLDER STEPS NAME=BATCH...   writes each site's samples, and all of them pooled
sites.py compare FOLDER POOLED NAME...     compares the models of those runs
"""

import json
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

TOLERANCE = 1e-4


def deal(folder: Path, steps: int, batches: dict[str, int]) -> None:
    """Each site gets samples of unequal length from its own part of the text."""
    text = Path(__file__).with_name("sample.txt").read_bytes()
    size, generator = len(text) // len(batches), random.Random(0)
    lines: dict[str, list[str]] = {name: [] for name in [*batches, "pooled"]}
    for _ in range(steps):
        for part, (name, batch) in enumerate(batches.items()):
            for _ in range(batch):
                start = part * size + generator.randrange(size - 64)
                ids = list(text[start : start + generator.randint(16, 64)])
                for owner in (name, "pooled"):
                    lines[owner].append(json.dumps({"input_ids": ids}) + "\n")
    for name, own in lines.items():
        (folder / f"{name}.jsonl").write_text("".join(own))


def compare(folder: Path, pooled: str, sites: list[str]) -> None:
    def weights(name: str) -> torch.Tensor:
        tensors = load_file(folder / name / "model" / "model.safetensors")
        return torch.cat([tensors[key].flatten() for key in sorted(tensors)])

    for site in sites:
        difference = (weights(site) - weights(pooled)).abs().max().item()
        print(f"No weight at {site} differs from one process's by more than {difference:.1e}.")
        if not difference <= TOLERANCE:
            sys.exit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    command, out, first, *rest = sys.argv[1:]
    if command == "deal":
        pairs = (word.split("=") for word in rest)
        deal(Path(out), int(first), {name: int(batch) for name, batch in pairs})
    else:
        compare(Path(out), first, rest)
