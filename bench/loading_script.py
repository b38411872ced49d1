"""One rank of a script that shards a model from a folder, and reports its peak memory."""

import argparse
import json
import resource
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import farspan


def sharded(args: argparse.Namespace) -> Any:
    if args.way == "loaded":
        return farspan.shard(LlamaForCausalLM.from_pretrained(args.model))
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(args.model))
    if args.way == "lora":
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    return farspan.shard(model, init=model._init_weights if args.way == "new" else args.model)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=["loaded", "folder", "new", "lora"])
    parser.add_argument("model", type=Path)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    peaks = [peak_bytes()]
    model = sharded(args)
    peaks.append(peak_bytes())
    ids = torch.arange(128).unsqueeze(0)
    model(input_ids=ids, labels=ids).loss.backward()
    peaks.append(peak_bytes())
    (args.model / f"peaks-{dist.get_rank()}.json").write_text(json.dumps(peaks))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
