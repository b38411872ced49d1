"""Finds things in modules, and in what they return."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from torch import Tensor, nn

Units = Iterable[nn.Module | type[nn.Module]]


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists and sequences that have a sibling of their own class."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    kinds = Counter(map(type, children))
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in children:
        if (
            is_list
            and kinds[type(child)] > 1
            and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        ):
            yield child
        else:
            yield from repeated_blocks(child)


def choose_units(model: nn.Module, wanted: Units | None) -> dict[nn.Module, str]:
    """The model, then its units, with their names."""
    chosen = list(repeated_blocks(model) if wanted is None else wanted)
    classes = tuple(item for item in chosen if isinstance(item, type))
    modules = {item for item in chosen if not isinstance(item, type)}
    units = {model: "the model"} | {
        module: name
        for name, module in model.named_modules()
        if name and (module in modules or isinstance(module, classes))
    }
    missing = [type(module).__name__ for module in modules - units.keys()]
    missing += [
        kind.__name__ for kind in classes if not any(isinstance(unit, kind) for unit in units)
    ]
    if missing:
        raise ValueError(f"units has a {missing[0]}, which is not in the model")
    return units


@dataclass
class Placed:
    """A parameter, its unit, and each attribute that holds it."""

    name: str
    parameter: nn.Parameter
    unit: int
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)


def place_parameters(model: nn.Module, units: Iterable[nn.Module]) -> list[Placed]:
    """Each goes to the innermost unit around it; one that units share goes to the model."""
    numbers = {unit: number for number, unit in enumerate(units)}
    placed: dict[nn.Parameter, Placed] = {}

    def visit(module: nn.Module, prefix: str, unit: int) -> None:
        unit = numbers.get(module, unit)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                entry = placed.setdefault(parameter, Placed(prefix + name, parameter, unit))
                entry.unit = unit if entry.unit == unit else 0
                entry.holders.append((module, name))
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.", unit)

    visit(model, "", 0)
    return list(placed.values())


def lasting_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that are in its state dict."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Through tuples, lists, dicts and dataclasses; all but tuples are changed in place."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple):
        items = [map_tensors(change, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list | MutableMapping):
        for key in range(len(value)) if isinstance(value, list) else list(value):
            value[key] = map_tensors(change, value[key])
    elif is_dataclass(value) and not isinstance(value, type):
        for entry in fields(value):
            object.__setattr__(value, entry.name, map_tensors(change, getattr(value, entry.name)))
    return value
