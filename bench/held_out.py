"""Prints, as JSON, the loss that transformers gives each model on some held-out data."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = -100
Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]  # ids and labels


def text_batches(text: Path, model: str, length: int) -> Batches:
    ids = AutoTokenizer.from_pretrained(model)(text.read_text(encoding="utf-8")).input_ids
    return ((batch, batch) for batch in torch.tensor(ids).unfold(0, length, length).split(8))


def answer_batches(path: Path, model: str) -> Batches:
    tokenizer = AutoTokenizer.from_pretrained(model)
    for record in map(json.loads, path.read_bytes().splitlines()):
        question = tokenizer(record["question"]).input_ids
        answer = tokenizer(record["answer"], add_special_tokens=False).input_ids
        answer.append(tokenizer.eos_token_id)
        yield torch.tensor([question + answer]), torch.tensor([[IGNORED] * len(question) + answer])


@torch.inference_mode()
def mean_loss(name: str, batches: Batches) -> float:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    total, count = 0.0, 0
    for ids, labels in batches:
        supervised = int((labels[:, 1:] != IGNORED).sum())
        total += model(input_ids=ids, labels=labels).loss.item() * supervised
        count += supervised
    return total / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("length", type=int, help="tokens per sample; 0 for questions and answers")
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    losses = [
        mean_loss(
            model,
            text_batches(args.data, model, args.length)
            if args.length
            else answer_batches(args.data, model),
        )
        for model in args.models
    ]
    print(json.dumps(losses))


if __name__ == "__main__":
    main()
