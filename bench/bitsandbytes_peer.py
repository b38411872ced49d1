"""Fine-tunes with bitsandbytes: all weights with its 8-bit AdamW, or LoRA adapters on its NF4.

It takes the flags of `farspan train`, and writes the same metrics and the model or the adapter.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import bitsandbytes
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from bench.peers import cross_entropy


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    """The model and its optimizer. Trained weights are fp32, since bf16 would lose updates."""
    if not args.lora_rank:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        return model, bitsandbytes.optim.AdamW8bit(model.parameters(), args.lr, weight_decay=0)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, quantization_config=nf4, device_map="cpu"
    )
    lora = peft.LoraConfig(
        r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules="all-linear"
    )
    model = peft.get_peft_model(model, lora)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return model, torch.optim.AdamW(trained, args.lr, weight_decay=0, fused=True)


def batches_of(path: Path, size: int) -> tuple[torch.Tensor, ...]:
    rows = [json.loads(line)["input_ids"] for line in path.read_text().splitlines()]
    return torch.split(torch.tensor(rows), size)


def loss_of(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return cross_entropy(model(input_ids=ids[:, :-1], use_cache=False).logits, ids[:, 1:])


def state_bytes(model: Any, optimizer: Any) -> int:
    tensors = [tensor for state in optimizer.state.values() for tensor in state.values()]
    for weight in model.parameters():
        scales = getattr(getattr(weight, "quant_state", None), "absmax", None)
        tensors += [weight, weight.grad, scales]
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model, optimizer = load(args)
    model.train()
    # Without bf16 instructions, PyTorch's bf16 matmul is several times slower than its fp32 one.
    autocast = args.dtype == "bf16" and torch.cpu._is_avx512_bf16_supported()
    lines = []
    for step, ids in enumerate(batches_of(args.data, args.batch)[: args.steps], start=1):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(model, ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        lines.append({"step": step, "loss": loss.item(), "seconds": time.perf_counter() - start})
    lines[-1]["state_bytes"] = state_bytes(model, optimizer)
    with torch.no_grad():
        held_out = batches_of(args.eval_data, args.batch)
        total = sum(loss_of(model, ids).item() * len(ids) for ids in held_out)
    lines[-1]["eval_loss"] = total / sum(len(ids) for ids in held_out)
    for part in (model, AutoTokenizer.from_pretrained(args.model)):
        part.save_pretrained(args.out / ("adapter" if args.lora_rank else "model"))
    (args.out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    for flag in ("--data", "--eval-data", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--steps", "--batch", "--threads", "--lora-rank"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    train(args)


if __name__ == "__main__":
    main()
