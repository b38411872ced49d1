"""Prints, as JSON, the loss that transformers gives each model folder on the bytes of a text."""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


@torch.inference_mode()
def mean_loss(folder: Path, rows: torch.Tensor) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    total = sum(model(input_ids=ids, labels=ids).loss.item() * len(ids) for ids in rows.split(32))
    return float(total / len(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("length", type=int, help="of a row")
    parser.add_argument("models", type=Path, nargs="+")
    args = parser.parse_args()
    rows = torch.tensor(list(args.text.read_bytes())).unfold(0, args.length, args.length)
    print(json.dumps([mean_loss(folder, rows) for folder in args.models]))


if __name__ == "__main__":
    main()
