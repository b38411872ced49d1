"""Builds one of transformers' models without its weights, and finds its parts."""

import copy
import inspect
from collections import defaultdict
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from farspan._modules import place_of

Config = Any  # a transformers.PreTrainedConfig

# The units, in the order of src/models/hosted/library.h. The layers follow, and then the head.
OUTER, EMBEDDING, FIRST_LAYER = 0, 1, 2

TOKEN_TYPES = {"token_type_ids", "mm_token_type_ids"}

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_MOST_LAYERS = 4096


class RefusalError(ValueError):
    """The model cannot be trained in this way. The text continues a sentence about the model."""


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def model_types() -> list[str]:
    return sorted(_CAUSAL.keys() | _IMAGE_TEXT.keys())


def read_config(fields: dict[str, Any]) -> Config:
    """Takes the classes from transformers alone, so a model's own code never runs."""
    kind = fields.get("model_type")
    if kind not in model_types():
        note = " (Farspan never runs a model's own code)" if "auto_map" in fields else ""
        raise RefusalError(
            f"is no causal or image-text model of transformers {transformers.__version__}; "
            f"upgrade transformers if the type is newer{note}"
        )
    _check_depth(fields)
    config_class = transformers.CONFIG_MAPPING[kind]
    return config_class.from_dict(config_class._decode_special_floats(_without_plugins(fields)))


def _without_plugins(fields: dict[str, Any]) -> dict[str, Any]:
    """These keys can name code on the hub."""
    return {
        key: _without_plugins(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in fields.items()
        if key != "auto_map" and not str(key).endswith(("_implementation", "_internal"))
    }


def _check_depth(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        is_depth = str(key).endswith(("layers", "n_layer", "depth")) and isinstance(value, int)
        if is_depth and value > _MOST_LAYERS:
            raise RefusalError(f"has {key} {value}, and the limit is {_MOST_LAYERS}")
        if isinstance(value, dict):
            _check_depth(value)


def sees_images(config: Config) -> bool:
    return config.model_type in _IMAGE_TEXT


def auto_class(config: Config) -> Any:
    if sees_images(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build(config: Config, dtype: torch.dtype, device: str) -> Any:
    with torch.device(device):
        return auto_class(config).from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=False
        )


class Skeleton:
    """A model whose weights are on the meta device, and the unit to which each belongs."""

    def __init__(self, config: Config, dtype: torch.dtype, device: torch.device) -> None:
        self.config = config
        self.model = build(config, dtype, "meta")
        self.dtype, self.device = dtype, device
        self._names: dict[nn.Module, str] = {one: name for name, one in self.model.named_modules()}
        self.keywords = set(inspect.signature(self.model.forward).parameters)
        self.embedding = self.model.get_input_embeddings()
        self.head = self.model.get_output_embeddings()
        if not isinstance(self.embedding, nn.Embedding) or not isinstance(self.head, nn.Linear):
            raise RefusalError("lacks one embedding of tokens, or one linear head")
        self.is_tied = self.head.weight is self.embedding.weight
        self.layers = self._find_layers()
        self.head_unit = EMBEDDING if self.is_tied else FIRST_LAYER + len(self.layers)

        self.weights: dict[str, torch.Tensor] = self.model.state_dict(keep_vars=True)
        names = defaultdict(list)
        for name, weight in self.weights.items():
            if not weight.is_floating_point():
                raise RefusalError(
                    f"stores a table of integers, which Farspan cannot shard ({name})"
                )
            names[id(weight)].append(name)
        # A tied weight has several names. It goes by the first, or by the embedding's.
        own = self.name_of(self.embedding) + ".weight"
        groups = [sorted(group, key=lambda name: name != own) for group in names.values()]
        self.aliases = {group[0]: group for group in groups}
        self._compute_buffers()

    def name_of(self, module: nn.Module) -> str:
        return self._names[module]

    def rotary(self) -> Any:
        """The module beside the layers that computes rotary tables, or None."""
        decoder = self.model.get_submodule(self.name_of(self.layers).rpartition(".")[0])
        return getattr(decoder, "rotary_emb", None)

    def inputs(
        self, ids: torch.Tensor, mask: torch.Tensor, images: dict[str, Any]
    ) -> dict[str, Any]:
        """The keywords of the model's forward."""
        inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
        if sees_images(self.config):  # Some of these models insist on knowing that it is all text.
            inputs |= dict.fromkeys(self.keywords & TOKEN_TYPES, torch.zeros_like(ids))
        for key, value in images.items():
            is_real = isinstance(value, torch.Tensor) and value.is_floating_point()
            moved = value.to(self.device) if isinstance(value, torch.Tensor) else value
            inputs[key] = moved.to(self.dtype) if is_real else moved
        return inputs

    def unit_of(self, name: str) -> int:
        if self.weights.get(name) is self.embedding.weight:
            return EMBEDDING
        if self.weights.get(name) is self.head.weight:
            return self.head_unit
        prefix = self.name_of(self.layers) + "."
        units = {
            FIRST_LAYER + int(alias.removeprefix(prefix).partition(".")[0])
            if alias.startswith(prefix)
            else OUTER
            for alias in self.aliases.get(name, [name])
        }
        return units.pop() if len(units) == 1 else OUTER

    def _find_layers(self) -> nn.ModuleList:
        """The list nearest to the embedding. If several are as near, the one with most weights."""
        owner = self.name_of(self.embedding)
        while owner:
            owner = owner.rpartition(".")[0]
            around = self.model.get_submodule(owner)
            for modules in (around.children(), around.modules()):
                lists = [m for m in modules if isinstance(m, nn.ModuleList) and _has_layers(m)]
                if lists:
                    return max(lists, key=lambda one: sum(p.numel() for p in one.parameters()))
        raise RefusalError("has no list of decoder layers")

    def _compute_buffers(self) -> None:
        """Rotary tables and the like are in no file. The initializer computes them."""
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            if name not in self.weights:
                table, key = place_of(self.model, name)
                table[key] = torch.zeros_like(buffer, device=self.device)
        for module in self.model.modules():
            module._is_hf_initialized = False
        self.model.initialize_weights()


def _has_layers(modules: nn.ModuleList) -> bool:
    """A layer has parts, unlike a projection."""
    return any(next(module.children(), None) is not None for module in modules)
