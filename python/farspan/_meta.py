"""Gives values to a model on the meta device, one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from farspan._collectives import communicator_of, refusing_together
from farspan._initializer import Initializer, initialize_fully
from farspan._modules import ParameterInfo, on_meta, place_of, substituted

Init = str | PathLike[str] | Initializer


@contextmanager
def initial_values(
    model: nn.Module,
    parameters: list[ParameterInfo],
    init: Init | None,
    group: dist.ProcessGroup | None,
) -> Iterator[Callable[[int], Tensor] | None]:
    """Yields a function that gives each whole weight, or None if the model has its values.

    Inside the block, the parameters are on the group's device but take no memory, and the modules
    hold stand-ins on the meta device.
    """
    absent = [entry.name for entry in parameters if entry.parameter.is_meta]
    if absent and init is None:
        raise ValueError(
            f"{absent[0]} is on the meta device; pass init= with a folder of safetensors files, "
            "or with a function that initializes a module"
        )
    if init is None:
        yield None
        return
    if not absent:
        raise ValueError("init= fills a model on the meta device, and this one has its weights")

    device = _device_of(group)
    communicator = communicator_of(group, device)
    own_seed = torch.randint(2**31, (1,), device="cpu").to(device)
    seed = int(communicator.all_gather(own_seed, "exact")[0])
    with refusing_together(communicator):
        source = _source_of(model, init, seed)
    given = {e.name: e.parameter.data for e in parameters if not e.parameter.is_meta}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    # An initializer that runs for one tensor must not reach those that have their values.
    hidden = [(place_of(model, name), buffer.to("meta")) for name, buffer in buffers.items()]

    def value_of(name: str) -> Tensor:
        with substituted(hidden):
            return given.pop(name) if name in given else source(name)

    with substituted((place, on_meta(e.parameter)) for e in parameters for place in e.places()):
        with refusing_together(communicator):
            _fill_buffers(model, buffers, value_of, device)
        for entry in parameters:
            _move_without_values(entry.parameter, device)
        yield lambda index: value_of(parameters[index].name)


def _source_of(model: nn.Module, init: Init, seed: int) -> Callable[[str], Tensor]:
    if callable(init):
        return partial(initialize_fully, model, init, seed)
    from farspan._transformers.pretrained import Pretrained

    return Pretrained(model, Path(init), seed).value_of


def _device_of(group: dist.ProcessGroup | None) -> torch.device:
    """The current GPU if the group has NCCL, or if there is no group; otherwise the CPU."""
    if torch.cuda.is_available() and (
        not dist.is_initialized() or "nccl" in dist.get_backend_config(group)
    ):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _fill_buffers(
    model: nn.Module,
    buffers: dict[str, Tensor],
    value_of: Callable[[str], Tensor],
    device: torch.device,
) -> None:
    filled: dict[Tensor, Tensor] = {}  # a buffer may have several names
    for name, buffer in buffers.items():
        if buffer not in filled:
            values = value_of(name) if buffer.is_meta else buffer
            filled[buffer] = values.to(device, buffer.dtype, copy=buffer.is_meta)
        table, key = place_of(model, name)
        table[key] = filled[buffer]


def _move_without_values(parameter: nn.Parameter, device: torch.device) -> None:
    """The parameter stays the same object, which an optimizer may already hold."""
    one_value = torch.zeros((), dtype=parameter.dtype, device=device)
    moved = nn.Parameter(one_value.expand(parameter.shape), parameter.requires_grad)
    moved.__dict__.update(parameter.__dict__)
    torch.utils.swap_tensors(parameter, moved)
