"""Applying a cut to a module that we own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data.models import all_names, throwaway
from secateurs._graph.surgery import attention, reparametrized
from secateurs._graph.surgery.factored import swap_in_factors
from secateurs._graph.surgery.integers import set_integer
from secateurs._graph.surgery.placeholders import swap_in
from secateurs._graph.surgery.plan import Cut, Kept
from secateurs._graph.surgery.torch_layers import update_composite_sizes, update_sizes

# transformers can copy an expert's weights for every token, and a recording then shows no layer.
_EXPERT_KERNELS = {"batched_mm": "eager", "auto": "grouped_mm"}


def plain(model: nn.Module) -> nn.Module:
    """Return a cheap copy to record, with plain parameters and attention that can be narrowed."""
    duplicate = throwaway(model)
    for module in list(duplicate.modules()):
        reparametrized.bake(module)
        if attention.can_be_narrowed(module):
            attention.narrow(module)
        config = vars(module).get("config")
        if (kernel := getattr(config, "_experts_implementation", None)) in _EXPERT_KERNELS:
            config._experts_implementation = _EXPERT_KERNELS[kernel]  # type: ignore[union-attr]
    attention.keep_off_fused_path(duplicate)
    return duplicate


def apply_cut(model: nn.Module, cut: Cut) -> Kept:
    """Cut the model in place, and return what each entry of its state dict has kept."""
    norms = []
    for path in dict.fromkeys(name.rpartition(".")[0] for name in cut.kept):
        module = model.get_submodule(path)
        norms += [(path, norm) for norm in reparametrized.weight_norms(module)]
        reparametrized.bake(module)

    tensors = all_names(model)
    kept = {id(tensors[name]): axes for name, axes in cut.kept.items()}
    for name, axes in cut.kept.items():
        # The tensor stays the same object, so ties, flags and other references to it hold.
        tensors[name].data = sliced(tensors[name].data, axes)
    for module in model.modules():
        own = [*module._parameters.values(), *module._buffers.values()]
        if isinstance(module, nn.MultiheadAttention):
            own.append(module.out_proj.weight)
        if any(id(tensor) in kept for tensor in own):
            update_sizes(module, kept.get(id(module._parameters.get("weight")), {}).get(0))
    for module in model.modules():
        update_composite_sizes(module)
    for address, value in cut.integers.items():
        set_integer(model, address, value)

    by_key = {name: kept[id(tensor)] for name, tensor in tensors.items() if id(tensor) in kept}
    for path, norm in norms:
        reparametrized.restore(model.get_submodule(path), norm)
        prefix = f"{path}." if path else ""
        if axes := by_key.pop(prefix + norm.name, {}):
            by_key[prefix + norm.direction] = axes
        if norm.dim in axes:
            by_key[prefix + norm.length] = {norm.dim: axes[norm.dim]}
    for path, placeholder in cut.placeholders.items():
        swap_in(model, path, *placeholder)
    swap_in_factors(model, cut.ranks, keep_values=False)
    for reduction in cut.reductions:
        by_key |= reduction.apply(model)
    attention.keep_off_fused_path(model)
    return by_key


def sliced(tensor: Tensor, kept: Mapping[int, Any]) -> Tensor:
    """Keep the given indices of each axis, which may be lists, arrays or tensors."""
    for axis, indices in kept.items():
        tensor = tensor.index_select(axis, torch.as_tensor(indices, device=tensor.device))
    return tensor
