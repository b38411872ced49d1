"""FSDP-style data parallelism for an nn.Module, at any ZeRO stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from farspan import _core, _misuse
from farspan._meta import Init, initial_values
from farspan._modules import Units, assign_parameters, choose_units
from farspan._sharding import Sharding, find_sharding, sharding_of
from farspan._tensor_parallel import tensor_parallel_splits

_Module = TypeVar("_Module", bound=nn.Module)


def shard(
    model: _Module,
    zero: int = 3,
    wire: str = "exact",
    *,
    units: Units | None = None,
    group: dist.ProcessGroup | None = None,
    init: Init | None = None,
) -> _Module:
    """Shards `model` in place for data parallelism, starting from the first rank's weights.

    `zero` is the ZeRO stage: 0 shards nothing (as DDP), 1 the optimizer state, 2 also the
    gradients, and 3 also the weights (as FSDP). `wire` is the format in which values are sent:
    exact, bf16, fp8, int8, 8bit or int4. `units` are the submodules, or their classes, whose
    weights are all-gathered together; by default, the model's repeated blocks.

    A model on the meta device needs `init`: a folder of safetensors files, as save_pretrained()
    writes, or a function that initializes one module, as for `model.apply`. No rank then holds the
    whole model.

    Afterwards `model.parameters()` are this rank's fp32 shards, under their original names. After
    backward, their gradients are averaged over `group`.
    """
    if find_sharding(model) is not None:
        raise ValueError(
            "the model, or a part of it, is sharded already; shard the whole model once"
        )
    names = choose_units(model, units)
    parameters = assign_parameters(model, names)
    with initial_values(model, parameters, init, group) as initial_value:
        Sharding(names, parameters, zero, wire, group, initial_value)
    if not hasattr(model, "no_sync"):
        object.__setattr__(model, "no_sync", partial(no_sync, model))
    _misuse.refuse_ddp_from_now_on()
    return model


def adopt(model: nn.Module, zero: int, wire: str, units: Units | None) -> Sharding:
    """Shards a model for one of the integrations, unless that has been done in the same way."""
    if find_sharding(model) is None:
        shard(model, zero, wire, units=units)
    sharding = sharding_of(model)
    if (sharding.zero, sharding.wire) != (zero, wire):
        raise ValueError(
            f"the model is sharded already, with zero={sharding.zero} and wire={sharding.wire!r}; "
            f"give the same here, not zero={zero} and wire={wire!r}"
        )
    if dist.is_initialized() and sharding.ranks != dist.get_world_size():
        raise ValueError(
            f"the model is sharded over {sharding.ranks} of the {dist.get_world_size()} ranks; "
            "call farspan.shard without a group, and after the process group has been started"
        )
    for name, parameter in model.named_parameters():
        if parameter not in sharding.indices:
            raise ValueError(
                f"{name} is outside the part that farspan.shard was given; shard the whole model, "
                "after adding any adapters"
            )
    if zero == 3:
        # With this, transformers keeps the ranks in step in generate() and in LayerDrop.
        for module in model.modules():
            module.__dict__["_is_fsdp_managed_module"] = True
    return sharding


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """As DDP's no_sync(): gradients accumulate until the next backward outside this context."""
    core = sharding_of(model).core
    before = core.set_sync(False)
    try:
        yield
    finally:
        core.set_sync(before)


def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clips by the global gradient norm, and returns that norm. Call it on every rank.

    If the norm is not finite, every rank drops its gradients, so the step changes nothing.
    """
    if (sharding := find_sharding(model)) is not None:
        return sharding.clip(model.parameters(), max_norm, norm_type)
    communicator, split_dims = tensor_parallel_splits(model)
    parameters: list[tuple[Tensor, bool]] = [(p, p in split_dims) for p in model.parameters()]
    return torch.tensor(_core.clip(parameters, max_norm, float(norm_type), communicator))
