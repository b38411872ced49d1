"""Checkpoints and full state dicts of a sharded model. Every rank must make each call."""

import io
import pickle
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from farspan._collectives import refusing_together
from farspan._modules import persistent_buffers, substituted
from farspan._optimizer_state import check_state, is_element_wise
from farspan._sharding import Sharding, sharding_of


def _names_by_group(sharding: Sharding, optimizer: Optimizer) -> list[list[str]]:
    names = {entry.parameter: entry.name for entry in sharding.parameters}
    if any(p not in names for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("the optimizer has a parameter that is not the model's")
    return [[names[p] for p in group["params"]] for group in optimizer.param_groups]


def _check_extra(extra: dict[str, Any]) -> None:
    """load() runs no code from the file, so what it would refuse is refused before the save."""
    for key, value in extra.items():
        data = io.BytesIO()
        try:
            torch.save(value, data)
            torch.load(io.BytesIO(data.getvalue()), map_location="cpu", weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError):
            raise ValueError(
                f"extra[{key!r}] must be made of tensors, numbers, strings, lists and dicts, so "
                "that it can be loaded safely; for an object such as a scheduler, pass its "
                "state_dict()"
            ) from None


def save(
    folder: str | PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Saves a checkpoint, in which each rank writes its own shards.

    An earlier checkpoint in `folder` is kept until the new one is complete. `extra` is any other
    state, such as the step and a scheduler's state_dict(); load() returns the first rank's.
    """
    sharding = sharding_of(model)
    optimizer_state: dict[int, dict[str, Tensor]] = {}
    metadata: dict[str, Any] = {
        "buffers": persistent_buffers(sharding.model),
        "extra": dict(extra or {}),
    }
    with refusing_together(*sharding.communicators):
        _check_extra(metadata["extra"])
    if optimizer is not None:
        check_state(sharding, optimizer)
        named = zip(optimizer.param_groups, _names_by_group(sharding, optimizer), strict=True)
        metadata["groups"] = [group | {"params": names} for group, names in named]
        metadata["counters"] = {}
        for index, entry in enumerate(sharding.parameters):
            for key, value in optimizer.state.get(entry.parameter, {}).items():
                if is_element_wise(key, value):
                    optimizer_state.setdefault(index, {})[key] = value
                else:
                    metadata["counters"].setdefault(entry.name, {})[key] = value
    data = io.BytesIO()
    torch.save(metadata, data)
    sharding.core.save(folder, optimizer_state, data.getvalue())


def load(
    folder: str | PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Loads a checkpoint, on any number of ranks and at any ZeRO stage, and returns its `extra`.

    If the files are damaged, this raises and changes nothing.
    """
    sharding = sharding_of(model)
    optimizer_state, data = sharding.core.load(folder)
    metadata = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    for name, buffer in persistent_buffers(sharding.model).items():
        if name not in metadata["buffers"]:
            raise ValueError(f"{folder} lacks the buffer {name}")
        buffer.detach().copy_(metadata["buffers"][name])
    extra: dict[str, Any] = metadata.get("extra", {})
    if optimizer is None:
        return extra

    groups = _names_by_group(sharding, optimizer)
    if [group["params"] for group in metadata.get("groups", [])] != groups:
        raise ValueError(f"{folder} holds no state of an optimizer with these parameter groups")
    state = {
        entry.name: optimizer_state.get(index, {}) | metadata["counters"].get(entry.name, {})
        for index, entry in enumerate(sharding.parameters)
    }
    state = {name: values for name, values in state.items() if values}
    optimizer.load_state_dict({"state": state, "param_groups": metadata["groups"]})
    return extra


def full_state_dict(model: nn.Module, *, keep: bool = True) -> dict[str, Tensor]:
    """Returns the unsharded state dict of a sharded model or of a part of one, on the CPU.

    A rank that passes `keep=False` takes part in the all-gathers, holds only one tensor at a time,
    and gets an empty dict.
    """
    sharding = sharding_of(model, or_part=True)
    if any(module is sharding.model for module in model.modules()):
        model = sharding.model
    named = dict(model.named_parameters(remove_duplicate=False))
    whole = _gather(sharding, set(named.values()), keep)
    if not keep:
        return {}
    state = {name: whole[parameter] for name, parameter in named.items()}
    buffers = persistent_buffers(model).items()
    return state | {name: buffer.to("cpu", copy=True) for name, buffer in buffers}


@contextmanager
def whole_weights(
    sharding: Sharding, wanted: Container[Tensor] = (), keep: bool = False
) -> Iterator[None]:
    """Gives the model its unsharded shapes, so that a library can save it as it does any model.

    On ranks that `keep` them, the `wanted` weights are on the CPU. All else is on the meta device.
    """
    whole = _gather(sharding, wanted, keep) if wanted else {}
    substitutes = []
    for entry, declared in zip(sharding.parameters, sharding.declared, strict=True):
        parameter = nn.Parameter(whole.get(entry.parameter, declared), declared.requires_grad)
        substitutes += [(place, parameter) for place in entry.places()]
    with substituted(substitutes), sharding.suspended():
        yield


def _gather(sharding: Sharding, wanted: Container[Tensor], keep: bool) -> dict[Tensor, Tensor]:
    sharding.core.wait_for_weights()
    gathered: dict[Tensor, Tensor] = {}
    for index, entry in enumerate(sharding.parameters):
        if entry.parameter in wanted:
            whole = sharding.core.whole(index)
            if keep:
                gathered[entry.parameter] = whole
    return gathered
