"""Each layer's width and time, before and after."""

import time
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.models import throwaway
from secateurs._report.figures import LayerCost, LayerFigures

_MOST_PASSES, _SECONDS = 7, 0.1


def layer_figures(
    original: nn.Module, candidate: nn.Module, call: Call
) -> tuple[LayerFigures, ...] | None:
    """Measure each layer in both models.

    Returns None if they are not of one class, or if either fails with hooks on its layers.
    """
    if type(original) is not type(candidate) or isinstance(original, torch.jit.ScriptModule):
        return None
    names = [name for name, module in original.named_modules() if _is_layer(module)]
    try:
        before, after = _profile(original, names, call), _profile(candidate, names, call)
    except Exception:  # a side figure must not cost the result
        return None
    removed = LayerCost(width=0, time_ms=0.0)
    layers = tuple(
        LayerFigures(name or "model", cost, after.get(name, removed))
        for name, cost in before.items()
    )
    return layers if after else None


def _is_layer(module: nn.Module) -> bool:
    own = module.named_parameters(recurse=False)
    return hasattr(module, "parametrizations") or any("weight" in n and p.ndim > 1 for n, p in own)


def _profile(model: nn.Module, names: list[str], call: Call) -> dict[str, LayerCost]:
    model = throwaway(model)
    modules = dict(model.named_modules())
    widths: dict[str, int] = {}
    passes: list[dict[str, float]] = []

    def clock(name: str, sign: int, *_: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        passes[-1][name] += sign * time.perf_counter()

    def measure(name: str, module: nn.Module, _: Any, output: Any) -> None:
        if name not in widths and (tensors := trees.tensors(output)):
            widths[name] = _width(module, tensors[0])

    for name in names:
        if name in modules and any(True for _ in modules[name].parameters()):
            modules[name].register_forward_pre_hook(partial(clock, name, -1))
            modules[name].register_forward_hook(partial(clock, name, 1))
            modules[name].register_forward_hook(partial(measure, name))
    end = time.perf_counter() + _SECONDS
    while not passes or (len(passes) < _MOST_PASSES and time.perf_counter() < end):
        passes.append(defaultdict(float))
        call.outputs(model)
    return {
        name: LayerCost(width, 1e3 * float(np.median([each[name] for each in passes])))
        for name, width in widths.items()
    }


def _width(module: nn.Module, output: Tensor) -> int:
    if output.is_nested:  # as inside nn.TransformerEncoder with a padding mask; it has no shape
        return output.size(-1)
    has_kernel = any(each.ndim > 2 and each.ndim == output.ndim for each in module.parameters())
    return output.shape[1 if has_kernel else -1] if output.ndim else 1
