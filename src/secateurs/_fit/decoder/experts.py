"""Giving stacked experts a linear layer each, so that they are measured and rounded as such."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._extras import optional

MATRICES = "gate_up_proj", "down_proj"


def stacked_experts(model: Any) -> dict[str, Any]:
    """Return by path the plain gated experts that a checkpoint stores one by one."""

    def suits(path: str, module: Any) -> bool:
        if [name for name, _ in module.named_parameters()] != [*MATRICES]:
            return False
        stored = as_stored(model, f"{path}.{MATRICES[1]}", module.down_proj.to("meta"))
        return not getattr(module, "is_transposed", True) and len(stored) > 1

    return {path: each for path, each in model.named_modules() if suits(path, each)}


def as_stored(model: Any, key: str, tensor: Tensor) -> dict[str, Tensor]:
    """Split a stacked tensor into the parts, and under the names, that a checkpoint has."""
    loading = optional("transformers.core_model_loading")
    return loading.revert_weight_conversion(model, {key: tensor})


def unstack(model: Any) -> set[nn.Module]:
    """Change a copy that we own, and return the new layers. Each is a view of its stack."""
    layers = set[nn.Module]()
    for experts in stacked_experts(model).values():
        for name in MATRICES:
            own = nn.ModuleList(map(_layer_of, experts._parameters.pop(name).data))
            experts.add_module(name, own)
            layers.update(own)
        experts.forward = partial(_routed, experts)
    return layers


def _layer_of(matrix: Tensor) -> nn.Linear:
    layer = nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    layer.weight = nn.Parameter(matrix, requires_grad=False)
    return layer


def _routed(experts: Any, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """An expert that no token reaches runs on no rows, so that every layer runs for every text."""
    total = torch.zeros_like(states)
    for n, (first, last) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        rows, places = torch.where(chosen == n)
        outputs = last(experts._apply_gate(first(states[rows])))
        total = total.index_add(0, rows, outputs * shares[rows, places, None])
    return total
