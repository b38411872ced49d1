"""Refuses, before any training, a Trainer that cannot work on a sharded model."""

import inspect
import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch.distributed as dist

from farspan._collectives import refusing_together
from farspan._sharding import Sharding

# Each of these training arguments, with what to do instead.
_UNSUPPORTED = {
    "fsdp": "Farspan takes FSDP's place, so leave it out",
    "deepspeed": "Farspan takes DeepSpeed's place, so leave it out",
    "parallelism_config": "Farspan shards over all ranks, so leave it out",
    "fp16": "the ranks' loss scalers could disagree on skipping a step, so use bf16",
    "fp16_full_eval": "a sharded model cannot be converted, so use bf16",
    "bf16_full_eval": "a sharded model cannot be converted, so use bf16",
    "auto_find_batch_size": "the ranks would restart at different times, so set a batch size",
    "enable_jit_checkpoint": "the ranks would save at different steps, so use save_steps",
    "use_vllm": "vLLM would be sent shards, so generate with transformers",
    "use_transformers_continuous_batching": "it converts the model, so leave it out",
}


def check_trainer(trainer: Any) -> None:
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"shard_trainer takes a transformers.Trainer, not a {type(trainer).__qualname__} of "
            f"{type(trainer).__module__}; for Lightning, use farspan.lightning.FarspanStrategy"
        )
    if "save_model" in vars(trainer):
        raise ValueError("the trainer has been through shard_trainer already")
    if trainer.model_wrapped is not trainer.model:
        raise ValueError(
            "the trainer has wrapped its model already; call shard_trainer before train"
        )
    # Accelerate's own configuration can turn these on too.
    in_effect = {"fsdp": trainer.is_fsdp_enabled, "deepspeed": trainer.is_deepspeed_enabled}
    in_effect["fp16"] = trainer.accelerator.scaler is not None
    for name, remedy in _UNSUPPORTED.items():
        if getattr(trainer.args, name, None) or in_effect.get(name):
            raise ValueError(f"shard_trainer cannot be used with {name}: {remedy}")
    if getattr(trainer.model, "is_quantized", False):
        raise ValueError(
            "shard_trainer cannot shard a quantized model; load it in fp32 or bf16, or use "
            "`farspan train --quantize` for QLoRA"
        )
    if trainer.args.world_size == 1 and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError(
            "the ranks were started together, but each trainer runs alone; on CPUs, set "
            "use_cpu=True in the training arguments"
        )
    if trainer.args.n_gpu > 1:
        raise ValueError("shard_trainer needs one process for each GPU; start it with torchrun")


def check_versions(trainer: Any, methods: list[tuple[Any, str]]) -> None:
    lacking = [
        f"{type(owner).__name__}.{name}" for owner, name in methods if not hasattr(owner, name)
    ]
    prepare = getattr(trainer.accelerator, "prepare_model", None)
    if prepare and "evaluation_mode" not in inspect.signature(prepare).parameters:
        lacking.append("evaluation_mode in Accelerator.prepare_model")
    if lacking:
        raise ImportError(
            f"shard_trainer needs {lacking[0]}, which transformers {version('transformers')} with "
            f"accelerate {version('accelerate')} lacks; it is tested with transformers 5.27 and "
            "accelerate 1.16"
        )


def check_shared_folder(args: Any, sharding: Sharding) -> None:
    """A rank that does not see the best checkpoint would keep its shards of the last step."""
    with tempfile.TemporaryDirectory(dir=args.output_dir if args.should_save else None) as own:
        probes = [own]
        if sharding.ranks > 1:
            dist.broadcast_object_list(probes)
        with refusing_together(*sharding.communicators):
            if not Path(args.output_dir, Path(probes[0]).name).exists():
                raise ValueError(
                    f"load_best_model_at_end needs every rank to see {args.output_dir}; put it "
                    "on a shared file system, or set save_on_each_node=True"
                )
