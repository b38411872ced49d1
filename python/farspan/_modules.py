"""Finds the FSDP units, parameters and buffers of a module, and the tensors in its outputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from torch import Tensor, nn

Units = Iterable[nn.Module | type[nn.Module]]
Place = tuple[dict[str, Any], str]  # a module's dictionary of parameters or buffers, and a key


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost members of a ModuleList or Sequential that share a sibling's class."""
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


def choose_units(model: nn.Module, requested: Units | None) -> dict[nn.Module, str]:
    """Returns the name of each unit, starting with the model itself, which is the root unit."""
    chosen = list(repeated_blocks(model) if requested is None else requested)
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
        raise ValueError(f"`units` has a {missing[0]}, which is not in the model")
    return units


@dataclass
class ParameterInfo:
    """A parameter, the index of its unit, and every (module, attribute name) that refers to it."""

    name: str
    parameter: nn.Parameter
    unit: int
    attributes: list[tuple[nn.Module, str]] = field(default_factory=list)

    def places(self) -> list[Place]:
        return [(module._parameters, name) for module, name in self.attributes]


def assign_parameters(model: nn.Module, units: Iterable[nn.Module]) -> list[ParameterInfo]:
    """Assigns each parameter to its innermost unit, or to the root if several units share it."""
    indices = {unit: index for index, unit in enumerate(units)}
    parameters: dict[nn.Parameter, ParameterInfo] = {}

    def visit(module: nn.Module, prefix: str, unit: int) -> None:
        unit = indices.get(module, unit)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                entry = parameters.setdefault(
                    parameter, ParameterInfo(prefix + name, parameter, unit)
                )
                entry.unit = unit if entry.unit == unit else 0
                entry.attributes.append((module, name))
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.", unit)

    visit(model, "", 0)
    return list(parameters.values())


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers that are in the model's state dict."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def place_of(model: nn.Module, name: str) -> Place:
    owner, _, key = name.rpartition(".")
    module = model.get_submodule(owner)
    return (module._parameters if key in module._parameters else module._buffers), key


@contextmanager
def substituted(substitutes: Iterable[tuple[Place, Any]]) -> Iterator[None]:
    """Puts other tensors in these places for the length of the block."""
    originals = []
    try:
        for (table, key), substitute in substitutes:
            originals.append((table, key, table[key]))
            table[key] = substitute
        yield
    finally:
        for table, key, original in reversed(originals):
            table[key] = original


def on_meta(parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies `function` to every tensor in nested tuples, lists, dicts and dataclasses.

    Tuples are rebuilt; the other containers are changed in place.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list | MutableMapping):
        for key in range(len(value)) if isinstance(value, list) else list(value):
            value[key] = map_tensors(function, value[key])
    elif is_dataclass(value) and not isinstance(value, type):
        for entry in fields(value):
            object.__setattr__(value, entry.name, map_tensors(function, getattr(value, entry.name)))
    return value
