"""Calls beyond the example that a language model's user will make."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data.calls import Call, positional_parameters


def with_padding(model: nn.Module, call: Call) -> Call:
    """Return the call with one padded token. Without any, attention skips code that reads sizes."""
    arguments = _by_name(model, call)
    tokens, mask = arguments.get("input_ids"), call.kwargs.get("attention_mask")
    if (
        not hasattr(model, "generate")
        or "attention_mask" not in inspect.signature(model.forward).parameters
        or not (isinstance(tokens, Tensor) and tokens.ndim == 2 and tokens.shape[1] > 1)
        or len(call.args) > 1
    ):
        return call
    mask = torch.ones_like(tokens) if mask is None else mask.clone()
    mask[0, -1] = 0
    return replace(call, kwargs=call.kwargs | {"attention_mask": mask})


def generating(model: nn.Module, call: Call) -> list[Call]:
    """Return a call that generates two tokens with the KV cache, if the model generates."""
    name = getattr(model, "main_input_name", "")
    prompt = _by_name(model, call).get(name)
    if not hasattr(model, "generate") or not isinstance(prompt, Tensor):
        return []

    def generate(model: Any, prompt: Tensor) -> Any:
        return model.generate(**{name: prompt}, min_new_tokens=2, max_new_tokens=2, use_cache=True)

    return [Call((prompt[:1, :8] if name == "input_ids" else prompt[:1],), {}, generate)]


def _by_name(model: nn.Module, call: Call) -> dict[str, Any]:
    if call.forward is not None:
        return {}
    names = [parameter.name for parameter in positional_parameters(model, None)]
    return dict(zip(names, call.args, strict=False)) | call.kwargs
