"""The hooks that run a user's module on src/frontends/module/module_state.h."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from farspan import _core, _misuse
from farspan._collectives import communicator_of
from farspan._modules import ParameterInfo, map_tensors, on_meta, persistent_buffers
from farspan._tensor_parallel import REPLICATED, tensor_parallel_splits


class _Hooks:
    """Unshards a unit around each call of a module."""

    def __init__(self, sharding: "Sharding", module: nn.Module, unit: int) -> None:
        self._sharding, self._module, self._unit = sharding, module, unit
        self.running_calls = 0
        self._before_id = module.register_forward_pre_hook(self._pre_forward, prepend=True).id
        self._after_id = module.register_forward_hook(self._post_forward, always_call=True).id

    def set_installed(self, installed: bool) -> None:
        before, after = self._module._forward_pre_hooks, self._module._forward_hooks
        if installed:
            before[self._before_id], after[self._after_id] = self._pre_forward, self._post_forward
            before.move_to_end(self._before_id, last=False)  # type: ignore[attr-defined]
        elif self.running_calls == 0:
            del before[self._before_id], after[self._after_id]

    # The hooks wait for transfers, so torch.compile must run them as they are. Unlike
    # torch.compiler.disable, this decorator loads the compiler only at the first call.
    @torch._disable_dynamo
    def _pre_forward(self, _module: nn.Module, _inputs: object) -> None:
        self.running_calls += 1
        self._sharding.enter(self._unit)

    @torch._disable_dynamo
    def _post_forward(self, _module: nn.Module, _inputs: object, output: Any) -> Any:
        if self.running_calls == 0:  # an earlier pre-hook has raised
            return None
        self.running_calls -= 1
        return self._sharding.leave(output)


class Sharding:
    """The sharding state of one model.

    The user's parameters hold this rank's shards. While a unit runs, its modules' attributes point
    to separate leaf tensors that hold the unsharded weights.
    """

    def __init__(
        self,
        units: dict[nn.Module, str],
        parameters: list[ParameterInfo],
        zero: int,
        wire: str,
        group: dist.ProcessGroup | None,
        initial_value: Callable[[int], Tensor] | None,
    ) -> None:
        self.model, self.parameters = next(iter(units)), parameters
        self.zero, self.wire = zero, wire
        self.ranks = dist.get_world_size(group) if dist.is_initialized() else 1
        self.indices: dict[Tensor, int] = {e.parameter: i for i, e in enumerate(parameters)}
        # The weights as the model declared them, on the meta device.
        self.declared = [on_meta(entry.parameter) for entry in parameters]
        self._is_suspended = False
        self._swaps: list[list[tuple[nn.Module, str, nn.Parameter, nn.Parameter]]] = [
            [] for _ in units
        ]
        self._calls: list[_core.Call | None] = []
        tp_communicator, split_dims = tensor_parallel_splits(self.model)
        weights: list[tuple[str, int, Tensor, Tensor, int | None]] = []
        for entry in parameters:
            parameter = entry.parameter
            leaf = nn.Parameter(parameter.data, parameter.requires_grad)
            if parameter in REPLICATED:
                REPLICATED[parameter].sum_gradients_of(leaf)
            weights.append((entry.name, entry.unit, leaf, parameter, split_dims.get(parameter)))
            self._swaps[entry.unit] += [(*holder, parameter, leaf) for holder in entry.attributes]

        replicas = communicator_of(
            group, parameters[0].parameter.device if weights else torch.device("cpu")
        )
        if tp_communicator is replicas and self.ranks > 1:
            raise ValueError(
                "the parallel linears use the same group as shard; pass it the data-parallel group"
            )
        self.communicators = [one for one in (replicas, tp_communicator) if one is not None]
        # Python's garbage collector cannot see a cycle that passes through C++.
        weak = weakref.proxy(self)
        self.core = _core.ShardedModuleState(
            list(units.values()),
            weights,
            zero,
            wire,
            replicas,
            tp_communicator,
            partial(Sharding._on_unshard, weak),
            lambda: list(persistent_buffers(weak.model).values()),
            partial(Sharding._on_gradients, weak),
            initial_value,
        )
        self._install_hooks(list(units))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded model cannot be copied or pickled; use farspan.full_state_dict")

    def _install_hooks(self, units: list[nn.Module]) -> None:
        # A module that holds a parameter may also be called on its own, as T5's encoder is.
        self._inner_hooks: list[list[_Hooks]] = []
        for unit, module in enumerate(units):
            _Hooks(self, module, unit)
            holders = dict.fromkeys(holder for holder, *_ in self._swaps[unit])
            self._inner_hooks.append([_Hooks(self, h, unit) for h in holders if h is not module])
        self.model.__dict__[_misuse.STATE] = self
        for holder in dict.fromkeys(holder for swaps in self._swaps for holder, *_ in swaps):
            holder.__dict__[_misuse.STATE] = self
            holder.register_state_dict_pre_hook(self._refuse_state_dict)
            holder.register_load_state_dict_pre_hook(self._take_shards)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """While a library saves or loads the model, calls gather nothing and state_dict() works."""
        before, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = before

    def enter(self, unit: int) -> None:
        """Unshards a unit until leave(), which must follow even if this raises."""
        self._calls.append(None)
        if not self._is_suspended:
            self._calls[-1] = self.core.open(unit)

    def leave(self, output: Any) -> Any:
        """Returns the unit's output, through which backward will unshard the unit again."""
        call = self._calls.pop()
        if call is None:
            return output
        outputs: dict[Tensor, Tensor] = {}
        map_tensors(lambda tensor: outputs.setdefault(tensor, tensor), output)
        outputs = dict(zip(outputs, self.core.close(call, list(outputs)), strict=True))
        return map_tensors(lambda tensor: outputs.get(tensor, tensor), output)

    def clip(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        chosen = {self.indices[p] for p in parameters if p in self.indices}
        return torch.tensor(self.core.clip(max_norm, float(norm_type), chosen))

    def _on_unshard(self, unit: int, unsharded: bool) -> None:
        for module, name, shard, leaf in self._swaps[unit]:
            module._parameters[name] = leaf if unsharded else shard
        # Inside a unit these have nothing to do, and each would split a compiled graph.
        for hooks in self._inner_hooks[unit]:
            hooks.set_installed(not unsharded)

    def _on_gradients(self) -> None:
        for index, entry in enumerate(self.parameters):
            shard = entry.parameter
            if shard.grad is not None and self.core.is_sharded(index):
                shard.grad = shard.grad.as_subclass(_misuse.ShardGradient)
                return  # a norm over the model includes the first gradient

    def _own_shards(self, module: nn.Module) -> dict[str, int]:
        """The index of each of the module's parameters that is only a shard at the moment."""
        found = {
            name: self.indices.get(p) for name, p in module._parameters.items() if p is not None
        }
        return {name: i for name, i in found.items() if i is not None and self.core.is_sharded(i)}

    def _refuse_state_dict(self, module: nn.Module, *_: object) -> None:
        if self._own_shards(module) and not self._is_suspended:
            raise RuntimeError(
                "this rank has only shards of the model; use farspan.save, or "
                "farspan.full_state_dict on every rank"
            )

    def _take_shards(
        self,
        module: nn.Module,
        state: dict[str, Any],
        prefix: str,
        options: dict[str, Any],
        *_: object,
    ) -> None:
        """Lets load_state_dict() take whole weights. `state` is a copy of the caller's dict."""
        options["assign_to_params_buffers"] = False  # a parameter must not be replaced
        for name, index in self._own_shards(module).items():
            whole = state.get(prefix + name)
            if isinstance(whole, Tensor) and whole.shape == self.declared[index].shape:
                state[prefix + name] = self.core.shard_of(index, whole)


def find_sharding(model: nn.Module) -> Sharding | None:
    """The state of a model that is sharded, is part of one that is, or contains one."""
    states = (module.__dict__.get(_misuse.STATE) for module in model.modules())
    return next((state for state in states if isinstance(state, Sharding)), None)


def sharding_of(model: nn.Module, *, or_part: bool = False) -> Sharding:
    sharding = find_sharding(model)
    if sharding is None:
        raise ValueError("the model has not been through farspan.shard")
    if not or_part and all(module is not sharding.model for module in model.modules()):
        raise ValueError("this is only a part of the model that went through farspan.shard")
    return sharding
