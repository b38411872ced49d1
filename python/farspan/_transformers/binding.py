"""Lends the engine's tensors to a model's modules, for as long as their unit runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from farspan._modules import Place, place_of, substituted
from farspan._transformers.skeleton import OUTER, Skeleton
from farspan._transformers.stored import Source, Weights


@dataclass
class Lora:
    modules: list[str] = field(default_factory=list)  # the linears that have adapters
    scale: float = 0.0
    dropout: float = 0.0


class _Absent(torch.Tensor):
    """Stands for a weight that is not here. It is NaN, and so is whatever is computed from it."""

    _is_param = True  # for isinstance(), as in Module.get_parameter()

    @classmethod
    def like(cls, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        one = torch.full((), torch.nan, dtype=weight.dtype, device=device)
        return one.expand(weight.shape).as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is nn.functional.embedding:  # which would copy the whole table first
                ids, table = args[:2]
                return table[0].expand(*ids.shape, -1).clone()
            return func(*args, **(kwargs or {}))


class Binder:
    """A unit's values are the parameters of its sources, and then A and B of each adapter."""

    def __init__(self, skeleton: Skeleton, units: list[list[Source]], lora: Lora) -> None:
        self._skeleton, self._units, self._lora = skeleton, units, lora
        self.device = skeleton.device
        self.trains_outer_unit = False  # known once that unit has run
        # Buffers are sharded and saved as weights are, but get no gradient. Every parameter gets
        # one, as it does after from_pretrained(), even if the model's constructor froze it.
        self._constants = {
            name for name, one in skeleton.weights.items() if not isinstance(one, nn.Parameter)
        }
        self._places: dict[str, list[Place]] = {}
        for aliases in skeleton.aliases.values():
            places = [place_of(skeleton.model, alias) for alias in aliases]
            self._places |= dict.fromkeys(aliases, places)
            for table, key in places:
                table[key] = _Absent.like(table[key], skeleton.device)
        self._adapters: list[list[str]] = [[] for _ in units]
        self._factors: dict[str, Any] = {}
        for name in lora.modules:
            self._adapters[skeleton.unit_of(name + ".weight")].append(name)
            self._adapt(name)

    @contextmanager
    def bound(self, unit: int, values: list[torch.Tensor]) -> Iterator[None]:
        if unit == OUTER:
            self.trains_outer_unit = any(value.requires_grad for value in values)
        rest = iter(values)
        weights: Weights = {}
        for source in self._units[unit]:
            weights |= source.convert([next(rest) for _ in source.parameters])
        changes: list[tuple[Place, Any]] = [
            (place, value.detach() if name in self._constants else value)
            for name, value in weights.items()
            for place in self._places[name]
        ]
        changes += [
            ((self._factors, name), (next(rest), next(rest))) for name in self._adapters[unit]
        ]
        with substituted(changes):
            yield

    def _adapt(self, name: str) -> None:
        def add_update(module: nn.Module, inputs: tuple[torch.Tensor], output: Any) -> Any:
            if self._factors[name] is None:
                return output
            down, up = self._factors[name]
            kept = nn.functional.dropout(inputs[0], self._lora.dropout, module.training)
            middle = nn.functional.linear(kept.to(down.dtype), down) * self._lora.scale
            return output + nn.functional.linear(middle, up).to(output.dtype)

        self._factors[name] = None
        self._skeleton.model.get_submodule(name).register_forward_hook(add_update)
