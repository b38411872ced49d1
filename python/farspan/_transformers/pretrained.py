"""Reads a user's model from a folder, one weight at a time, as from_pretrained() would."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from farspan._initializer import initialize_fully
from farspan._modules import persistent_buffers
from farspan._transformers.drawing import initializer_of
from farspan._transformers.stored import converter_for, is_recomputed, rename_keys, run_converter
from farspan._transformers.weight_files import WeightFiles

# What peft and torch.compile add to a weight's name.
_WRAPPERS = re.compile(r"\b(base_layer|original_module|modules_to_save\.\w+|_orig_mod)\.")
_PLAIN_FLOATS = {torch.float64, torch.float32, torch.bfloat16, torch.float16}


class Pretrained:
    """The folder fills the first of transformers' models in `model`, or else `model` itself."""

    def __init__(self, model: nn.Module, folder: Path, seed: int) -> None:
        self._model, self._folder, self._seed = model, folder, seed
        self._files = WeightFiles(folder)
        self._initialize_as_transformers = initializer_of(model)
        modules: dict[str, Any] = dict(model.named_modules())
        prefix = next((name for name, m in modules.items() if isinstance(m, PreTrainedModel)), "")
        self._inner = modules[prefix]
        self._inner_modules = set(self._inner.modules())
        adapted = (module for module in modules.values() if hasattr(module, "peft_config"))
        self._adapters = getattr(next(adapted, None), "peft_config", {})

        tensors = dict(self._inner.named_parameters(remove_duplicate=False))
        tensors |= persistent_buffers(self._inner)
        self._weights: dict[str, Tensor] = {_WRAPPERS.sub("", n): t for n, t in tensors.items()}
        # The pattern and stored key of each tensor that makes up a weight.
        self._stored: dict[str, list[tuple[str | None, str]]] = defaultdict(list)
        self._converted: dict[str, str] = {}  # the first of the weights that one conversion gives
        unused = self._match_keys()

        # A tied weight may be stored under any of its names.
        aliases = defaultdict(list)
        for name, tensor in tensors.items():
            aliases[tensor].append(name)
        self._names: dict[str, str] = {}  # the weight in the folder, by the name in `model`
        new = []
        for tensor, names in aliases.items():
            plain = (_WRAPPERS.sub("", name) for name in names)
            if stored := next((n for n in plain if n in self._stored or n in self._converted), ""):
                self._names |= {f"{prefix}.{name}".lstrip("."): stored for name in names}
            elif tensor.is_meta and not self._is_never_stored(names[0]):
                new.append(names[0])
        self._check_new(new)
        self._warn(new + self._parameters_outside(tensors), unused)

    def value_of(self, name: str) -> Tensor:
        if not self.has(name):
            return initialize_fully(self._model, self._initialize, self._seed, name)
        weight = self._names[name]
        if weight in self._converted:
            return self._convert(self._converted[weight], "cpu")[weight]
        return self._files.read(self._stored[weight][0][1])

    def has(self, name: str) -> bool:
        return name in self._names

    def renames_weights(self) -> bool:
        return any(key != name for name, stored in self._stored.items() for _, key in stored)

    def _is_never_stored(self, name: str) -> bool:
        """LoRA starts anew, and some models compute a weight, as Marian does its positions."""
        computed = getattr(self._inner, "_keys_to_ignore_on_load_missing", None) or []
        return any(re.search(pattern, name) for pattern in (r"\.lora_", *computed))

    def _match_keys(self) -> list[str]:
        """Returns the stored keys that give no weight."""
        keys, unused = self._files.paths, []
        renamed: Any = ((key, key, None) for key in keys)
        if isinstance(self._inner, PreTrainedModel):
            renamed = rename_keys(self._inner, self._weights, keys)
        for key, name, pattern in renamed:
            if name in self._weights:
                self._stored[name].append((pattern, key))
            elif not is_recomputed(key):
                unused.append(key)
        for name, ((pattern, key), *_) in self._stored.items():
            made = self._convert(name, "meta") if pattern else {name: self._files.read(key)}
            for weight, value in made.items():
                self._check(key, value, self._weights[weight])
            if pattern:
                self._converted |= dict.fromkeys(made, name)
        return unused

    def _convert(self, name: str, device: str) -> dict[str, Tensor]:
        stored = self._stored[name]
        tensors = [(str(pattern), key, self._files.read(key).to(device)) for pattern, key in stored]
        return run_converter(self._inner, converter_for(self._inner, tensors[0][0]), name, tensors)

    def _check(self, key: str, value: Tensor, weight: Tensor) -> None:
        if weight.is_floating_point() and value.dtype not in _PLAIN_FLOATS:
            raise ValueError(
                f"{self._folder} holds {key} as {value.dtype}; init= needs a model that is not "
                "quantized"
            )
        if value.shape != weight.shape:
            raise ValueError(
                f"{self._folder} gives {key} the shape {list(value.shape)}, but the model has "
                f"{list(weight.shape)}; build the model from that folder's config.json"
            )

    def _parameters_outside(self, inside: dict[str, Tensor]) -> list[str]:
        """Those on the meta device that are no part of the model which the folder fills."""
        covered = set(inside.values())
        outside = {
            p: n for n, p in self._model.named_parameters() if p.is_meta and p not in covered
        }
        for name, module in self._model.named_modules():
            if isinstance(module, PreTrainedModel) and outside.keys() & set(module.parameters()):
                raise ValueError(
                    f"{self._folder} can fill only one of transformers' models, and {name} is a "
                    "second on the meta device; load that one with from_pretrained"
                )
        return list(outside.values())

    def _check_new(self, new: list[str]) -> None:
        """Only a head may be new: a weight outside the base model of one of transformers'."""
        base = getattr(self._inner, "base_model_prefix", "")
        has_head = isinstance(self._inner, PreTrainedModel) and hasattr(self._inner, base)
        for name in new:
            if not has_head or (name.startswith(f"{base}.") and ".pooler." not in name):
                raise ValueError(f"{self._folder} lacks the model's {name}")

    def _warn(self, new: list[str], unused: list[str]) -> None:
        for names, fate in (
            (new, "lacks {}, which start anew"),
            (unused, "has {}, which go unused"),
        ):
            if names:
                listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
                warnings.warn(
                    f"{self._folder} {fate.format(f'the weights {listed}')}", stacklevel=1
                )

    def _initialize(self, module: Any) -> None:
        if module not in self._inner_modules and hasattr(module, "reset_parameters"):
            module.reset_parameters()
        if not hasattr(module, "reset_lora_parameters"):
            self._initialize_as_transformers(module)
            return
        for adapter, config in self._adapters.items():
            if config.init_lora_weights not in (True, "gaussian") or config.use_dora:
                raise ValueError(
                    "on the meta device, LoRA needs init_lora_weights=True or 'gaussian', and no "
                    "DoRA; load the model with its weights for the others"
                )
            module.reset_lora_parameters(adapter, config.init_lora_weights)
