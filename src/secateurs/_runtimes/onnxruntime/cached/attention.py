"""Attention as ONNX Runtime's fused kernels, through the interface of Hugging Face's models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._extras import optional
from secateurs._runtimes.onnxruntime.cached.operators import operator

_NAME = "secateurs"


@contextmanager
def attending_with(model: Any, function: Callable[..., Any]) -> Iterator[None]:
    """Models make no mask for an attention that they do not know."""
    functions = optional("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS
    for module in model.modules():
        if config := vars(module).get("config"):
            config._attn_implementation_internal = _NAME
    functions[_NAME] = function
    try:
        yield
    finally:
        del functions[_NAME]


def _joined(heads: Tensor) -> Tensor:
    """Turn (1, heads, positions, size) into (1, positions, heads * size)."""
    return heads.transpose(1, 2).reshape(1, -1, int(heads.shape[1]) * int(heads.shape[3]))


def _split(joined: Tensor, like: Tensor) -> Tensor:
    return joined.reshape(1, -1, int(like.shape[1]), int(like.shape[3]))


def multi_head(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend to keys and values that already include those of the cache."""
    bias, heads = position_bias, int(query.shape[1])
    if getattr(module, "is_causal", False):
        keys, queries = torch.arange(key.shape[2]), torch.arange(query.shape[2])
        is_later = keys > (queries + key.shape[2] - query.shape[2])[:, None]
        hidden = is_later[None, None].float() * -1e9
        bias = hidden if bias is None else bias + hidden
    inputs = [flat := _joined(query), key, value, *([] if bias is None else [bias])]
    attributes = {"num_heads_i": heads, "scale_f": scaling or int(query.shape[3]) ** -0.5}
    (output,) = operator("com.microsoft::MultiHeadAttention", inputs, [flat.shape], **attributes)
    return _split(output, query), None


@dataclass
class CachedAttention:
    """Causal attention whose kernel keeps the cache, and rotates queries and keys if it can.

    A first run without `past` finds each attention's shapes, and where its rotation begins.
    """

    rotations: tuple[Tensor, Tensor] | None  # the cosines and sines of each position
    has_window: bool = False
    shapes: list[tuple[int, int, int]] = field(default_factory=list)  # heads, key heads and size
    past: list[Tensor] = field(default_factory=list)
    present: list[Tensor] = field(default_factory=list)
    lengths: tuple[Tensor, ...] = ()
    _outputs: dict[nn.Module, Tensor] = field(default_factory=dict)
    _unrotated: dict[nn.Module, list[nn.Module | None]] = field(default_factory=dict)

    def remember(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """A forward hook for the modules whose output may be the next query or key."""
        if isinstance(output, Tensor):
            self._outputs[module] = output

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        heads, key_heads, size = int(query.shape[1]), int(key.shape[1]), int(query.shape[3])
        if not self.past:
            self.has_window |= bool(sliding_window)
            self.shapes.append((heads, key_heads, size))
            self._unrotated[module] = [self._before_rotation(module, x) for x in (query, key)]
            return torch.randn_like(query.transpose(1, 2)), None
        attributes = {
            "num_heads_i": heads,
            "kv_num_heads_i": key_heads,
            "scale_f": scaling or size**-0.5,
        }
        if sliding_window:
            attributes["local_window_size_i"] = sliding_window
        if softcap:
            attributes["softcap_f"] = float(softcap)
        inputs, tables = [*map(_joined, (query, key, value))], list[Tensor]()
        if self.rotations and all(sources := self._unrotated[module]):
            inputs[:2] = [
                self._outputs[each].reshape(1, -1, count * size)
                for each, count in zip(filter(None, sources), (heads, key_heads), strict=True)
            ]
            attributes["do_rotary_i"], tables = 1, [*self.rotations]
        past = self.past[len(self.present) :][:2]
        shapes = inputs[0].shape, past[0].shape, past[1].shape
        inputs += [*past, *self.lengths, *tables]
        output, *present = operator(
            "com.microsoft::GroupQueryAttention", inputs, shapes, **attributes
        )
        self.present += present
        return _split(output, query), None

    def _before_rotation(self, attention: nn.Module, rotated: Tensor) -> nn.Module | None:
        """Find the child whose output, with the halves of each head rotated, is this tensor."""
        if not self.rotations or 2 * self.rotations[0].shape[1] != rotated.shape[3]:
            return None
        cos, sin = (each[: rotated.shape[2]] for each in self.rotations)
        for child in filter(self._outputs.__contains__, attention.children()):
            if self._outputs[child].numel() == rotated.numel():
                a, b = _split(self._outputs[child], rotated).transpose(1, 2).chunk(2, 3)
                if torch.allclose(
                    torch.cat([a * cos - b * sin, b * cos + a * sin], 3), rotated, atol=1e-4
                ):
                    return child
        return None
