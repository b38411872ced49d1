"""Catches uses of a sharded model that would give a wrong result, or an obscure error."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

STATE = "_farspan"  # the attribute under which a module keeps its Sharding

_NORMS = {torch._foreach_norm, torch.linalg.vector_norm, torch.linalg.norm, torch.norm, Tensor.norm}
# These optimizers look at a whole matrix, or keep quantized state that depends on its layout.
_NOT_ELEMENT_WISE = re.compile(
    r"adafactor|apollo|galore|grokadam|lamb\b|lars\b|layerwise|lbfgs|lomo|muon|shampoo|soap"
    r"|stableadam|^bitsandbytes|^torchao",
    re.IGNORECASE,
)


class ShardGradient(Tensor):
    """An ordinary tensor, except that taking its norm gives a warning."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _NORMS:
            warnings.warn(
                "this norm covers only this rank's shard of the gradient, so "
                "torch.nn.utils.clip_grad_norm_ clips a sharded model wrongly; call "
                "farspan.clip_grad_norm_(model, max_norm) on every rank instead",
                RuntimeWarning,
                stacklevel=2,
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


@functools.cache
def refuse_ddp_from_now_on() -> None:
    """DDP would compare the ranks' shards, and fail with a message about their sizes."""
    nn.modules.module.register_module_module_registration_hook(_refuse_ddp)


def _refuse_ddp(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    for name, parameter in child.named_parameters():
        sharding = child.get_submodule(name.rpartition(".")[0]).__dict__.get(STATE)
        if sharding is None or name in parent.parameters_to_ignore:
            continue
        if sharding.ranks > 1 and parameter in sharding.indices:
            raise ValueError(
                "DDP cannot wrap a model that has been through farspan.shard, which averages the "
                "gradients itself. With transformers or TRL, call farspan.shard_trainer(trainer) "
                "before train(). With Lightning, pass strategy=farspan.lightning.FarspanStrategy() "
                "and leave out farspan.shard"
            )


def check_element_wise(optimizer: Optimizer, zero: int) -> None:
    """Refuses the optimizers that are known to compute something else on flat shards."""
    kind = type(optimizer)
    if zero > 0 and _NOT_ELEMENT_WISE.search(f"{kind.__module__}.{kind.__name__}"):
        raise ValueError(
            f"{kind.__name__} of {kind.__module__.partition('.')[0]} needs whole weights or keeps "
            f"quantized state, and zero={zero} gives it flat shards; use an element-wise "
            "optimizer such as torch.optim.AdamW, or zero=0"
        )
