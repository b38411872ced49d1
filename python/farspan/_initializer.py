"""Runs a model's initializer for one tensor, while all others stay on the meta device."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from farspan._modules import place_of, substituted

Initializer = Callable[[nn.Module], object]


@torch.no_grad()
def initialize(
    model: nn.Module, name: str, blank: Tensor, initializer: Initializer, seed: int
) -> Tensor:
    """Returns `blank`, initialized as the tensor `name`. Earlier draws do not change the result."""
    path = name.split(".")
    table, key = place = place_of(model, name)
    if isinstance(table[key], nn.Parameter):
        blank = nn.Parameter(blank, requires_grad=False)
    with substituted([(place, blank)]), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        # As in Module.apply, a module's initializer runs after those of its parts.
        for end in reversed(range(len(path))):
            initializer(model.get_submodule(".".join(path[:end])))
        value: Tensor = table[key].data
    return value


def initialize_fully(model: nn.Module, initializer: Initializer, seed: int, name: str) -> Tensor:
    """As initialize(), but it raises ValueError unless the initializer sets every value."""
    table, key = place_of(model, name)

    def starting_from(fill: float) -> Tensor:
        blank = torch.full_like(table[key], fill, device="cpu")
        return initialize(model, name, blank, initializer, seed)

    if table[key].is_floating_point():
        value = starting_from(torch.nan)
        is_set = not value.is_meta and not value.isnan().any()
    else:
        value = starting_from(0)
        is_set = not value.is_meta and value.equal(starting_from(1))
    if not is_set:
        raise ValueError(
            f"the initializer leaves {name} without values; it must set every parameter and "
            "buffer that is on the meta device"
        )
    return value
