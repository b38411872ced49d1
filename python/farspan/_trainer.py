"""Runs transformers' Trainer, and so TRL's trainers, on a sharded model.

Accelerate has no way to add a kind of parallelism, so a few methods of the one trainer and of its
accelerator are wrapped. Checkpoints stay in the Trainer's own format.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from farspan._collectives import refusing_together
from farspan._misuse import check_element_wise
from farspan._modules import Units
from farspan._optimizer_state import load_whole_state_dict, whole_state_dict
from farspan._saving import whole_weights
from farspan._shard import adopt
from farspan._sharding import Sharding, find_sharding

_Trainer = TypeVar("_Trainer")
_Method = Callable[..., Any]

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
}


def shard_trainer(
    trainer: _Trainer, zero: int = 3, wire: str = "exact", *, units: Units | None = None
) -> _Trainer:
    """Makes a transformers.Trainer, or any subclass, shard its model instead of using DDP.

    The arguments are those of `shard`. Call it on every rank, before train() or evaluate().
    """
    _check_trainer(trainer)
    _ShardedTrainer(trainer, zero, wire, None if units is None else list(units))
    return trainer


def _check_trainer(trainer: Any) -> None:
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
    _check_versions(trainer)
    # Accelerate's own configuration can turn these on too.
    in_effect = {"fsdp": trainer.is_fsdp_enabled, "deepspeed": trainer.is_deepspeed_enabled}
    in_effect["fp16"] = trainer.accelerator.scaler is not None
    for name, remedy in _UNSUPPORTED.items():
        if getattr(trainer.args, name, None) or in_effect.get(name):
            raise ValueError(f"shard_trainer cannot be used with {name}: {remedy}")
    if trainer.args.world_size == 1 and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError(
            "the ranks were started together, but each trainer runs alone; on CPUs, set "
            "use_cpu=True in the training arguments"
        )
    if trainer.args.n_gpu > 1:
        raise ValueError("shard_trainer needs one process for each GPU; start it with torchrun")


def _check_versions(trainer: Any) -> None:
    lacking = [
        f"{type(owner).__name__}.{name}"
        for owner, names in _wrapped_methods(trainer)
        for name in names
        if not hasattr(owner, name)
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


def _wrapped_methods(trainer: Any) -> list[tuple[Any, list[str]]]:
    loading = ["_load_from_checkpoint", "_load_best_model", "_load_optimizer_and_scheduler"]
    return [
        (trainer, ["save_model", "_save_optimizer_and_scheduler", *loading]),
        (trainer.accelerator, ["prepare_model", "prepare_optimizer", "clip_grad_norm_"]),
    ]


class _ShardedTrainer:
    """Each public method stands in for one of _wrapped_methods, which it gets as `original`."""

    def __init__(self, trainer: Any, zero: int, wire: str, units: Units | None) -> None:
        self._trainer = trainer
        self._settings = (zero, wire, units)
        self._is_saving = False
        self._sharding = self._shard_model()
        self._shard_reference()
        for owner, names in _wrapped_methods(trainer):
            for name in names:
                wrapper = getattr(self, name.removeprefix("_"))
                setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def _shard_model(self) -> Sharding:
        model, optimizer = self._trainer.model, self._trainer.optimizer
        is_new = find_sharding(model) is None
        sharding = adopt(model, *self._settings)
        if is_new and optimizer is not None and optimizer.state:
            load_whole_state_dict(sharding, optimizer, optimizer.state_dict())
        # With this, generate() goes on until every rank has finished, as ZeRO-3 needs.
        for module in model.modules():
            if sharding.zero == 3 and hasattr(module, "generate"):
                module._is_fsdp_managed_module = True
        if hasattr(model, "num_parameters"):  # the loggers and total_flos read it
            count = model.num_parameters

            @functools.cache
            def count_whole(*args: Any, **kwargs: Any) -> Any:
                with whole_weights(sharding):
                    return count(*args, **kwargs)

            model.num_parameters = count_whole
        return sharding

    def _shard_reference(self) -> None:
        """TRL's reference model is frozen, so only ZeRO-3 has anything of it to shard."""
        reference = getattr(self._trainer, "ref_model", None)
        if not isinstance(reference, nn.Module):
            return
        if self._sharding.zero == 3:
            adopt(reference.requires_grad_(False), *self._settings)
        if getattr(self._trainer.args, "sync_ref_model", False):
            pairs = zip(reference.parameters(), self._trainer.model.parameters(), strict=True)
            with refusing_together(*self._sharding.communicators):
                if any(theirs.shape != ours.shape for theirs, ours in pairs):
                    raise ValueError(
                        "sync_ref_model needs both models sharded alike; use zero=3 with no "
                        "frozen weights, or zero=0"
                    )

    def prepare_model(
        self,
        original: _Method,
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> Any:
        if model is not self._trainer.model:
            return original(model, device_placement, evaluation_mode)
        if find_sharding(model) is None:  # model_init has made another
            self._sharding = self._shard_model()
        # Evaluation mode adds autocast and torch.compile, and leaves out DDP.
        return original(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, original: _Method, optimizer: Any, **kwargs: Any) -> Any:
        check_element_wise(optimizer, self._sharding.zero)
        return original(optimizer, **kwargs)

    def clip_grad_norm_(
        self,
        _original: _Method,
        parameters: Iterable[Tensor],
        max_norm: float,
        norm_type: float = 2,
    ) -> Tensor:
        return self._sharding.clip(parameters, max_norm, norm_type)

    def save_model(self, original: _Method, *args: Any, **kwargs: Any) -> Any:
        if self._is_saving:  # push_to_hub saves again
            return original(*args, **kwargs)
        self._is_saving = True
        try:
            with whole_weights(
                self._sharding, self._saved_weights(), self._trainer.args.should_save
            ):
                return original(*args, **kwargs)
        finally:
            self._is_saving = False

    def _saved_weights(self) -> set[Tensor]:
        """peft saves its adapters and perhaps the embeddings, but never the frozen blocks."""
        adapters = getattr(self._trainer.model, "peft_config", {}).keys()
        return {
            entry.parameter
            for entry in self._sharding.parameters
            if not adapters
            or entry.unit == 0
            or entry.parameter.requires_grad
            or adapters & entry.name.split(".")
        }

    def save_optimizer_and_scheduler(self, original: _Method, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._trainer.optimizer.optimizer  # inside Accelerate's wrapper
        whole = whole_state_dict(self._sharding, optimizer, self._trainer.args.should_save)
        with optimizer.register_state_dict_post_hook(lambda *_: whole):
            return original(*args, **kwargs)

    def load_from_checkpoint(self, original: _Method, *args: Any, **kwargs: Any) -> Any:
        """load_state_dict() takes whole weights, but the loaders first list the model's keys."""
        self._sharding.allows_state_dict = True
        try:
            return original(*args, **kwargs)
        finally:
            self._sharding.allows_state_dict = False

    load_best_model = load_from_checkpoint

    def load_optimizer_and_scheduler(self, original: _Method, checkpoint: str | None) -> None:
        """The Trainer's own would load the whole state onto each rank's GPU."""
        from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

        if checkpoint is None or not Path(checkpoint, OPTIMIZER_NAME).is_file():
            original(checkpoint)
            return
        load = functools.partial(torch.load, map_location="cpu", weights_only=True)
        whole = load(Path(checkpoint, OPTIMIZER_NAME), mmap=True)
        load_whole_state_dict(self._sharding, self._trainer.optimizer, whole)
        self._trainer.lr_scheduler.load_state_dict(load(Path(checkpoint, SCHEDULER_NAME)))
