"""Replacing a linear layer or a convolution by two thinner ones."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._graph.surgery.torch_layers import update_sizes

Ranks = dict[str, int]  # by module

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Factored(nn.Module):
    """Two layers in place of one. The parent can still read the old layer's settings and weight."""

    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__()
        weight = layer_matrix(layer)
        if not 0 < rank <= min(weight.shape):
            raise ValueError(f"a layer of shape {list(weight.shape)} has no rank {rank}")
        self.inputs_first = _has_inputs_first(layer)
        self.first: Any
        if type(layer) in _CONVOLUTIONS:
            self.first = copy.deepcopy(layer)
            self.first.weight.data, self.first.bias = layer.weight.data[:rank].clone(), None
            update_sizes(self.first, None)
            self.second = type(layer)(rank, len(weight), 1, bias=False).to(weight)
        else:
            self.first = nn.Linear(weight.shape[1], rank, bias=False).to(weight)
            self.second = nn.Linear(rank, len(weight), bias=False).to(weight)
        self.second.bias = layer.bias
        for factor in (self.first, self.second):
            factor.weight.requires_grad_(layer.weight.requires_grad)
        for name, value in vars(layer).items():
            if isinstance(value, int | str | tuple) and not name.startswith("_"):
                vars(self).setdefault(name, value)
        self.train(layer.training)

    @property
    def weight(self) -> Tensor:
        whole = torch.tensordot(self.second.weight.flatten(1), self.first.weight, 1)
        return whole.T if self.inputs_first else whole

    @property
    def bias(self) -> Tensor | None:
        return self.second.bias

    def forward(self, input: Tensor) -> Tensor:
        return self.second(self.first(input))


def can_factor(layer: nn.Module) -> bool:
    """Whether calling the layer does nothing but apply its weight and its bias."""
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return False
    if type(layer) in (nn.Linear, *_CONVOLUTIONS):
        return getattr(layer, "groups", 1) == 1 and "weight" in layer._parameters
    weight, bias = (layer._parameters.get(name) for name in ("weight", "bias"))
    if weight is None or bias is None or weight.ndim != 2 or not _has_inputs_first(layer):
        return False
    x = torch.randn(2, 3, len(weight)).to(weight)
    try:
        return len(layer.state_dict()) == 2 and torch.allclose(
            layer(x), x @ weight + bias, 1e-3, 1e-3
        )
    except Exception:
        return False


def layer_matrix(model: nn.Module, path: str = "") -> Tensor:
    """Return the weight of the layer at that path, as (outputs, columns)."""
    layer: Any = model.get_submodule(path)
    weight = layer.weight.detach()
    return weight.T if _has_inputs_first(layer) else weight.flatten(1)


def break_even(shape: tuple[int, ...]) -> float:
    """Return the rank at which two factors hold as many weights as the matrix."""
    return math.prod(shape) / sum(shape)


def swap_in_factors(model: nn.Module, ranks: Ranks, keep_values: bool) -> None:
    """Factor the layers in place. With `keep_values`, the factors come from a truncated SVD."""
    for path, rank in ranks.items():
        layer = model.get_submodule(path)
        pair = Factored(layer, rank)
        if keep_values:
            left, values, right = torch.linalg.svd(layer_matrix(layer).float(), full_matrices=False)
            root = values[:rank].sqrt()
            first, second = pair.first.weight.data, pair.second.weight.data
            first.copy_((root[:, None] * right[:rank]).reshape(first.shape))
            second.copy_((left[:, :rank] * root).reshape(second.shape))
        for parent in list(model.modules()):
            parent._modules.update(
                {n: pair for n, each in parent._modules.items() if each is layer}
            )


def _has_inputs_first(layer: nn.Module) -> bool:
    """Whether the weight is (inputs, outputs), as in Hugging Face's `Conv1D`."""
    return not isinstance(layer, (nn.Linear, *_CONVOLUTIONS))
