"""An optimizer's state, between this rank's shards and the form that it has in one process."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from farspan._collectives import refusing_together
from farspan._sharding import Sharding

# Optimizer state that is not element-wise, even where it has the shape of a scalar parameter.
_SCALAR_STATE = {"step", "mu_product", "eta", "mu"}
# A key beside "state" and "param_groups", which an unsharded optimizer passes over.
_MASTERS = "farspan_master_weights"


def is_element_wise(key: str, value: object) -> bool:
    return key not in _SCALAR_STATE and isinstance(value, Tensor)


def check_state(sharding: Sharding, optimizer: Optimizer) -> None:
    """Raises ValueError on every rank if any has state that cannot be saved as shards."""
    with refusing_together(*sharding.communicators):
        for parameter, state in optimizer.state.items():
            for key, value in state.items():
                if is_element_wise(key, value) and (
                    type(value) is not Tensor or value.shape != parameter.shape
                ):
                    raise ValueError(
                        f"the optimizer's {key} is quantized or not element-wise, so it cannot be "
                        "saved as shards; use an optimizer such as torch.optim.AdamW, or save "
                        "without the optimizer"
                    )


def _weight_indices(sharding: Sharding, optimizer: Optimizer) -> list[int]:
    """In the order in which a state dict numbers the parameters."""
    return [sharding.indices[p] for group in optimizer.param_groups for p in group["params"]]


def whole_state_dict(sharding: Sharding, optimizer: Optimizer, keep: bool) -> dict[str, Any]:
    """Collective. Ranks that do not `keep` the result get one that lacks the tensors' values.

    It also has the fp32 master weights of a 16-bit model, without which a resumed run would differ.
    """

    def gather(index: int, shard: Tensor) -> Tensor:
        whole = sharding.core.whole_values(index, shard)
        return whole if keep else whole.to("meta")

    if sharding.zero > 0:
        check_state(sharding, optimizer)
    indices, result = _weight_indices(sharding, optimizer), optimizer.state_dict()
    result["state"] = {
        number: {
            key: gather(indices[number], value)
            if is_element_wise(key, value) and sharding.core.is_sharded(indices[number])
            else value
            for key, value in state.items()
        }
        for number, state in sorted(result["state"].items())
    }
    result[_MASTERS] = {
        number: gather(index, sharding.parameters[index].parameter)
        for number, index in enumerate(indices)
        if sharding.parameters[index].parameter.dtype != sharding.declared[index].dtype
    }
    return result


@torch.no_grad()
def load_whole_state_dict(sharding: Sharding, optimizer: Optimizer, whole: dict[str, Any]) -> None:
    """Takes this rank's part of what whole_state_dict(), or an unsharded optimizer, has given."""
    indices = _weight_indices(sharding, optimizer)
    saved = sum(len(group["params"]) for group in whole["param_groups"])
    if saved != len(indices):
        raise ValueError(f"the saved optimizer has {saved} parameters, and this one {len(indices)}")
    state = {
        number: {
            # A copy, since a view would keep the whole tensor in memory.
            key: sharding.core.shard_of(indices[number], value).clone()
            if is_element_wise(key, value) and sharding.core.is_sharded(indices[number])
            else value
            for key, value in values.items()
        }
        for number, values in whole["state"].items()
    }
    optimizer.load_state_dict({"state": state, "param_groups": whole["param_groups"]})
    for number, master in whole.get(_MASTERS, {}).items():
        index = indices[number]
        sharding.parameters[index].parameter.copy_(sharding.core.shard_of(index, master))
