"""One rank of a user's script for TRL's SFTTrainer. Only the way in which it shards differs."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer

from bench.peer_models import apply_fsdp2
from bench.peers import add_job_flags


class Metrics(TrainerCallback):  # type: ignore[misc]
    def __init__(self, path: Path) -> None:
        self._path = path

    def on_log(self, _args: Any, state: Any, _control: Any, logs: Any, **_: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            with self._path.open("a") as file:
                print(json.dumps({"step": state.global_step, "loss": logs["loss"]}), file=file)


def make_trainer(args: argparse.Namespace) -> Any:
    settings = SFTConfig(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=args.micro_batch,
        learning_rate=args.lr,
        max_grad_norm=args.clip,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        ddp_find_unused_parameters=False,
        ddp_bucket_cap_mb=1,
        logging_steps=1,
        save_strategy="no",
    )
    torch.manual_seed(0)
    vocabulary = Tokenizer(models.WordLevel({"<eos>": 0}, "<eos>"))  # the rows are tokens already
    return SFTTrainer(
        LlamaForCausalLM(LlamaConfig.from_pretrained(args.model, attn_implementation="sdpa")),
        settings,
        train_dataset=Dataset.from_list(list(map(json.loads, args.data.read_text().splitlines()))),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="<eos>"),
        callbacks=[Metrics(args.out / "metrics.jsonl")],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=["ddp", "fsdp2", "farspan"])
    add_job_flags(parser)
    parser.add_argument("--zero", type=int, default=3, help="farspan, and 2 or 3 for fsdp2")
    parser.add_argument("--wire", default="exact", help="farspan")
    parser.add_argument("--half-gradients", action="store_true", help="fsdp2: reduce in bf16")
    parser.add_argument(
        "--half-weights", action="store_true", help="fsdp2: gather and compute in bf16"
    )
    args = parser.parse_args()

    trainer = make_trainer(args)
    torch.set_num_threads(1)
    if args.layout == "farspan":
        import farspan

        farspan.shard_trainer(trainer, args.zero, args.wire)
    elif args.layout == "fsdp2":
        # Accelerate applies FSDP only on GPUs, so this does what it would, and leaves out DDP.
        apply_fsdp2(trainer.model, args.half_gradients, args.half_weights, reshards=args.zero == 3)
        accelerator = trainer.accelerator
        accelerator.prepare_model = partial(accelerator.prepare_model, evaluation_mode=True)
    trainer.train()


if __name__ == "__main__":
    main()
