"""Runs transformers' Trainer, and so TRL's trainers, on a sharded model.

Accelerate has no way to add a kind of parallelism, so a few methods of the one trainer and of its
accelerator are wrapped. Checkpoints stay in the Trainer's own format.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from farspan._collectives import refusing_together
from farspan._misuse import check_element_wise
from farspan._modules import Units, persistent_buffers
from farspan._optimizer_state import load_whole_state_dict, whole_state_dict
from farspan._saving import whole_weights
from farspan._shard import adopt
from farspan._sharding import Sharding, find_sharding
from farspan._trainer_checks import check_shared_folder, check_trainer, check_versions

_Trainer = TypeVar("_Trainer")
_Method = Callable[..., Any]

# The methods that _ShardedTrainer wraps, by the trainer's attribute that has them.
_WRAPPED = {
    "": [
        "save_model",
        "_save_optimizer_and_scheduler",
        "_load_from_checkpoint",
        "_load_best_model",
        "_load_optimizer_and_scheduler",
    ],
    "accelerator": ["prepare_model", "prepare_optimizer", "clip_grad_norm_"],
    "callback_handler": ["on_train_end"],
}


def shard_trainer(
    trainer: _Trainer, zero: int = 3, wire: str = "exact", *, units: Units | None = None
) -> _Trainer:
    """Makes a transformers.Trainer, or any subclass, shard its model instead of using DDP.

    The arguments are those of `shard`. Call it on every rank, before train() or evaluate().
    """
    check_trainer(trainer)
    check_versions(trainer, _wrapped_methods(trainer))
    _ShardedTrainer(trainer, zero, wire, None if units is None else list(units))
    return trainer


def _wrapped_methods(trainer: Any) -> list[tuple[Any, str]]:
    return [
        (getattr(trainer, attribute) if attribute else trainer, name)
        for attribute, names in _WRAPPED.items()
        for name in names
    ]


class _ShardedTrainer:
    """Each public method stands in for one of _WRAPPED, which it gets as `original`."""

    def __init__(self, trainer: Any, zero: int, wire: str, units: Units | None) -> None:
        self._trainer = trainer
        self._settings = (zero, wire, units)
        self._is_saving = False
        self._sharding = self._shard_model()
        self._shard_reference()
        if trainer.args.load_best_model_at_end and not trainer.args.save_on_each_node:
            check_shared_folder(trainer.args, self._sharding)
        for owner, name in _wrapped_methods(trainer):
            wrapper = getattr(self, name.removeprefix("_"))
            setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def _shard_model(self) -> Sharding:
        model, optimizer = self._trainer.model, self._trainer.optimizer
        is_new = find_sharding(model) is None
        sharding = adopt(model, *self._settings)
        if is_new and optimizer is not None and optimizer.state:
            load_whole_state_dict(sharding, optimizer, optimizer.state_dict())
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
        with self._with_whole_weights():
            return original(*args, **kwargs)

    def on_train_end(self, original: _Method, *args: Any, **kwargs: Any) -> Any:
        """To upload the model, W&B and DVCLive save it with a Trainer of their own."""
        callbacks = self._trainer.callback_handler.callbacks
        choices = (getattr(callback, "_log_model", None) for callback in callbacks)
        if not any(getattr(choice, "is_enabled", choice is True) for choice in choices):
            return original(*args, **kwargs)
        model = self._trainer.model
        model.to = lambda *_: model  # that Trainer would move the whole weights to the GPU
        try:
            with self._with_whole_weights():
                return original(*args, **kwargs)
        finally:
            del model.to

    @contextmanager
    def _with_whole_weights(self) -> Iterator[None]:
        if self._is_saving:  # push_to_hub saves again
            yield
            return
        self._is_saving = True
        try:
            with whole_weights(
                self._sharding, self._saved_weights(), self._trainer.args.should_save
            ):
                yield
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

    def load_from_checkpoint(
        self, original: _Method, resume_from_checkpoint: str, *args: Any, **kwargs: Any
    ) -> None:
        with self._sharding.suspended():
            original(resume_from_checkpoint, *args, **kwargs)
        self._load_renamed_weights(Path(resume_from_checkpoint))

    def load_best_model(self, original: _Method) -> None:
        with self._sharding.suspended():
            original()
        self._load_renamed_weights(Path(self._trainer.state.best_model_checkpoint))

    @torch.no_grad()
    def _load_renamed_weights(self, folder: Path) -> None:
        """save_pretrained() renames some weights, such as experts, and the Trainer skips those."""
        from transformers import PreTrainedModel

        from farspan._transformers.pretrained import Pretrained

        sharding, model = self._sharding, self._trainer.model
        if not isinstance(model, PreTrainedModel) or not any(folder.glob("model*.safetensors")):
            return
        with whole_weights(sharding):
            saved = Pretrained(model, folder, seed=0)
            if not saved.renames_weights():
                return
            for index, entry in enumerate(sharding.parameters):
                if saved.has(entry.name):
                    entry.parameter.copy_(sharding.core.shard_of(index, saved.value_of(entry.name)))
            for name, buffer in persistent_buffers(model).items():
                if saved.has(name):
                    buffer.copy_(saved.value_of(name))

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
