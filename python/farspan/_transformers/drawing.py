"""Draws a new model's weights with transformers' initializer, one module at a time."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers import core_model_loading as loading

from farspan._initializer import Initializer, initialize
from farspan._transformers.skeleton import Skeleton
from farspan._transformers.stored import StoredLayout, Weights


class Drawer:
    def __init__(self, skeleton: Skeleton, layout: StoredLayout) -> None:
        self._skeleton, self._layout = skeleton, layout
        self._initializer = initializer_of(skeleton.model)
        # A layer's experts are drawn together, and the engine asks for them one by one.
        self._spare: dict[tuple[str, int], torch.Tensor] = {}

    def draw(self, tensor: str, seed: int) -> torch.Tensor:
        """`tensor` is one of the engine's. The result depends only on its name and the seed."""
        if (tensor, seed) not in self._spare:
            self._spare.clear()
            self._spare = {(name, seed): one for name, one in self._with(tensor, seed).items()}
        return self._spare.pop((tensor, seed))

    def _with(self, tensor: str, seed: int) -> Weights:
        skeleton, layout = self._skeleton, self._layout
        source = next(s for s in layout.sources if any(tensor in one for one in s.parameters))
        weights = {}
        for name in source.weights:
            blank = torch.zeros(skeleton.weights[name].shape)
            weights[name] = initialize(skeleton.model, name, blank, self._initializer, seed)
        if tensor in layout.transposed:
            return {tensor: weights[tensor].t()}
        if tensor in weights:
            return weights
        return dict(loading.revert_weight_conversion(skeleton.model, weights))


def initializer_of(model: nn.Module) -> Initializer:
    """Initializes a module as the nearest of transformers' models around it would."""
    owners = {
        module: owner
        for owner in model.modules()
        if isinstance(owner, PreTrainedModel)
        for module in owner.modules()
    }
    return lambda module: owners[module]._init_weights(module) if module in owners else None
