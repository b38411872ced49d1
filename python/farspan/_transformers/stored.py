"""Relates the tensors of a model's files to its weights.

transformers renames tensors as it loads them, and converts some: it stacks a layer's experts into
one weight, for example. The engine holds a renamed tensor under the name of its weight, and a
converted one as the file has it. So it reads only the pieces that a rank needs, and exports the
layout that it was given. Conversions run in forward, where stacking costs nothing.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from farspan._transformers.skeleton import RefusalError, Skeleton

Shapes = dict[str, list[int]]
Weights = dict[str, torch.Tensor]


@dataclass
class Source:
    """Some of the engine's parameters, and how their values give some of the model's weights."""

    parameters: list[Shapes]  # each is its pieces, joined along the first dimension
    convert: Callable[[list[torch.Tensor]], Weights]
    weights: list[str]


@dataclass
class StoredLayout:
    sources: list[Source] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # the engine's, by the name in the file
    transposed: list[str] = field(default_factory=list)  # the engine holds [outputs, inputs]
    unused: list[str] = field(default_factory=list)


def as_given(skeleton: Skeleton, name: str) -> Source:
    shape = list(skeleton.weights[name].shape)
    return Source([{name: shape}], lambda values: {name: values[0]}, [name])


def saved_shapes(skeleton: Skeleton) -> Shapes:
    """What save_pretrained() would write for a new model."""
    weights = {name: skeleton.weights[name].detach() for name in skeleton.aliases}
    saved = loading.revert_weight_conversion(skeleton.model, weights)
    return {name: list(tensor.shape) for name, tensor in saved.items()}


def rename_keys(
    model: Any, weights: Weights, keys: Iterable[str]
) -> Iterator[tuple[str, str, str | None]]:
    """Yields each stored key, the weight that it gives, and its converter's pattern if any."""
    transforms = get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, weights
        )
        yield (key, key, None) if name not in weights and key in weights else (key, name, pattern)


def converter_for(model: Any, pattern: str) -> Any:
    return next(
        one
        for one in get_model_conversion_mapping(model)
        if isinstance(one, loading.WeightConverter) and pattern in one.source_patterns
    )


def run_converter(
    model: Any, converter: Any, name: str, tensors: Iterable[tuple[str, str, torch.Tensor]]
) -> Weights:
    """Each of `tensors` is a pattern, a stored key and its values. `name` is the first result."""
    own = copy.deepcopy(converter)
    for pattern, key, value in tensors:
        own.add_tensor(name, key, pattern, value)
    with _KeepGradients():
        made = own.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def read_layout(skeleton: Skeleton, stored: Shapes) -> StoredLayout:
    """Follows from_pretrained(). Raises RefusalError unless the tensors give every weight."""
    layout = StoredLayout()
    first_name = {alias: name for name, aliases in skeleton.aliases.items() for alias in aliases}
    converted: dict[str, dict[str, list[str]]] = {}  # by weight and by the converter's pattern
    for key, name, pattern in rename_keys(skeleton.model, skeleton.weights, stored):
        if name not in skeleton.weights:
            layout.unused.append(key)
        elif pattern is not None:
            converted.setdefault(name, {}).setdefault(pattern, []).append(key)
            layout.names[key] = key
        else:
            _check_shape(skeleton, key, name, stored[key])
            # The engine itself compares a tied head with the embedding.
            is_head = name == skeleton.name_of(skeleton.head) + ".weight"
            layout.names[key] = name if is_head else first_name[name]

    for name in dict.fromkeys(first_name[n] for n in layout.names.values() if n in first_name):
        if name not in converted:
            layout.sources.append(_renamed(skeleton, name, layout))
    for name, keys in converted.items():
        converter = converter_for(skeleton.model, next(iter(keys)))
        layout.sources.append(_converted(skeleton, name, converter, keys, stored))

    given = {first_name[name] for source in layout.sources for name in source.weights}
    if missing := [name for name in skeleton.aliases if name not in given]:
        raise RefusalError(f"has weights that lack {missing[0]}, which config.json calls for")
    layout.unused = [key for key in layout.unused if not is_recomputed(key)]
    return layout


def is_recomputed(key: str) -> bool:
    """Old files hold masks and rotary tables."""
    return bool(re.search(r"(inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$", key))


def _check_shape(skeleton: Skeleton, key: str, name: str, shape: list[int]) -> None:
    if (wanted := list(skeleton.weights[name].shape)) != shape:
        raise RefusalError(f"has {key} with shape {shape}, but config.json makes it {wanted}")


def _renamed(skeleton: Skeleton, name: str, layout: StoredLayout) -> Source:
    shape = list(skeleton.weights[name].shape)
    if len(shape) == 2 and isinstance(skeleton.model.get_submodule(_owner(name)), Conv1D):
        layout.transposed.append(name)
        return Source([{name: shape[::-1]}], lambda values: {name: values[0].t()}, [name])
    return as_given(skeleton, name)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _converted(
    skeleton: Skeleton, name: str, converter: Any, keys: dict[str, list[str]], stored: Shapes
) -> Source:
    flat = [(pattern, key) for pattern, group in keys.items() for key in group]

    def convert(values: list[torch.Tensor]) -> Weights:
        tensors = [(*source, value) for source, value in zip(flat, values, strict=True)]
        return run_converter(skeleton.model, converter, name, tensors)

    made = convert([torch.empty(stored[key], device="meta") for _, key in flat])
    for weight, value in made.items():
        _check_shape(skeleton, flat[0][1], weight, list(value.shape))
    if not _stacks_experts(converter):
        return Source([{key: stored[key]} for _, key in flat], convert, list(made))
    experts = zip(*(keys[pattern] for pattern in converter.source_patterns), strict=True)
    pieces = {key: stored[key] for expert in experts for key in expert}
    shape = made[name].shape
    return Source([pieces], lambda values: {name: values[0].view(shape)}, [name])


def _stacks_experts(converter: Any) -> bool:
    """Whether the result is each expert's tensors in turn, laid end to end in memory."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
    return len(converter.target_patterns) == 1 and steps in ([stack], [stack, join])


class _KeepGradients(TorchFunctionMode):
    """transformers converts under no_grad. This undoes that, operation by operation."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch._C._set_grad_enabled:
            return func(self._enabled)
        return func(*args, **(kwargs or {}))
