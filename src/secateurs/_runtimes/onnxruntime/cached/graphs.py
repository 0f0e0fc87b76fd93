"""Tracing a model into graphs with a KV cache, whose matrices are only named."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from secateurs._data.decoders import cache_argument, has_encoder, within_window
from secateurs._data.models import throwaway
from secateurs._extras import optional
from secateurs._runtimes.generation import Source
from secateurs._runtimes.onnxruntime.cached.attention import (
    CachedAttention,
    attending_with,
    multi_head,
)
from secateurs._runtimes.onnxruntime.cached.operators import DOMAIN, replace_layers
from secateurs._runtimes.onnxruntime.quantize.editing import MICROSOFT, tidy

DECODER, ENCODER = "model.onnx", "encoder.onnx"
PAST, PRESENT, CROSS = "past_key_values", "present", "cross"
_OPSET = 20
_NEW, _OLD = 3, 2  # tokens in the traced call

Shapes = Mapping[str, list[int | str]]


@dataclass(frozen=True)
class Graphs:
    files: dict[str, ir.Model]
    attentions: list[tuple[int, int, int]]  # without an encoder: the heads, key heads and head size
    context: int = 0  # without an encoder: the most tokens that the graph takes


def traced(model: Any, source: Source, context: int) -> Graphs:
    model = throwaway(model).eval().requires_grad_(False)
    width = len(getattr(head := model.get_output_embeddings(), "column_of_token", head.weight))
    replace_layers(model)
    head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, -1:],))
    logits: Shapes = {"logits": [1, 1, width]}
    if has_encoder(model):
        with attending_with(model, multi_head):
            return _with_encoder(model, source, logits)
    attention = CachedAttention(_rotations(model, context))
    for module in model.modules():
        module.register_forward_hook(attention.remember)
    with attending_with(model, attention):
        return _decoder_only(model, attention, logits, context)


def _names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}.{number}.{part}" for number in range(count) for part in ("key", "value")]


def _cache_shapes(prefix: str, tensors: list[Tensor], length: str) -> dict[str, list[int | str]]:
    pairs = zip(_names(prefix, len(tensors) // 2), tensors, strict=True)
    return {name: [1, each.shape[1], length, each.shape[3]] for name, each in pairs}


def _rotations(model: nn.Module, context: int) -> tuple[Tensor, Tensor] | None:
    found = [each for each in model.modules() if "inv_freq" in each._buffers]
    if len(found) != 1:
        return None
    cos, sin = found[0](torch.zeros(1), torch.arange(context)[None])
    if getattr(found[0], "rope_type", None) == "longrope":
        vars(found[0])["rope_type"] = "default"  # Within the context, its frequencies stay.
    return cos[0].chunk(2, 1)[0].contiguous(), sin[0].chunk(2, 1)[0].contiguous()


def _decoder_only(model: Any, attention: CachedAttention, logits: Shapes, context: int) -> Graphs:
    ids = torch.ones(1, _NEW, dtype=torch.long)
    model(input_ids=ids, use_cache=False)
    if not attention.shapes:
        raise ValueError("its attention does not go through transformers' attention interface")
    if not attention.has_window:  # A window may be in the model's mask alone, which is not traced.
        context = within_window(model, context) or context

    def forward(ids: Tensor, mask: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        # The kernel takes a length and no mask, so padding is dropped and never enters the cache.
        ids = ids.index_select(1, mask[0, -ids.shape[1] :].nonzero()[:, 0])
        total = mask.sum(1)
        # Past the context this index is out of range, so the runtime refuses the call.
        total = total + torch.zeros(1, dtype=torch.long).index_select(0, (total > context).long())
        attention.past, attention.present = [*past], []
        attention.lengths = (total - 1).int(), total[0].int()
        positions = torch.arange(ids.shape[1])[None] + total - ids.shape[1]
        output = model(input_ids=ids, position_ids=positions, use_cache=False)
        return output.logits, *attention.present

    past = [torch.zeros(1, heads, _OLD, size) for _, heads, size in attention.shapes for _ in "kv"]
    inputs: Shapes = {
        "input_ids": [1, "sequence_length"],
        "attention_mask": [1, "total_sequence_length"],
    }
    graph = _export(
        model,
        forward,
        [ids, torch.ones(1, _NEW + _OLD, dtype=torch.long), *past],
        {**inputs, **_cache_shapes(PAST, past, "past_sequence_length")},
        {**logits, **_cache_shapes(PRESENT, past, "present_sequence_length")},
    )
    return Graphs({DECODER: graph}, attention.shapes, context)


def _with_encoder(model: Any, source: Source, logits: Shapes) -> Graphs:
    """The encoder's file ends in each block's keys and values, which no new token changes."""
    transformers, ids = optional("transformers"), torch.ones(1, _NEW, dtype=torch.long)
    states = model.get_encoder()(**source)[0][:, :1]

    def decode(
        ids: Tensor, states: Tensor, *past: Tensor
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        parts = transformers.DynamicCache(), transformers.DynamicCache()
        halves = past[: len(past) // 2], past[len(past) // 2 :]
        for part, tensors in zip(parts, halves, strict=True):
            for number, (key, value) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
                part.update(key, value, number)
                part.layers[number].keys, part.layers[number].values = key, value
        options = {
            cache_argument(model): transformers.EncoderDecoderCache(*parts),
            "use_cache": True,
        }
        output = model(decoder_input_ids=ids, encoder_outputs=(states,), **options)
        own, cross = (
            [x for each in part.layers for x in (each.keys, each.values)] for part in parts
        )
        return output.logits, own, cross

    def encoder(*inputs: Tensor) -> list[Tensor]:
        return decode(ids, model.get_encoder()(**dict(zip(source, inputs, strict=True)))[0])[2]

    def decoder(ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        scores, present, _ = decode(ids, states, *past)
        return scores, *present

    past, cross = decode(ids[:, :_OLD], states)[1], encoder(*source.values())
    cross_shapes = _cache_shapes(CROSS, cross, "encoder_length")
    source_shapes: Shapes = {
        name: [*each.shape] if each.is_floating_point() else [1, "encoder_length"]
        for name, each in source.items()
    }
    inputs: Shapes = {
        "input_ids": [1, "sequence_length"],
        **_cache_shapes(PAST, past, "past_length"),
    }
    outputs = {**logits, **_cache_shapes(PRESENT, past, "present_length")}
    files = {
        ENCODER: _export(model, encoder, [*source.values()], source_shapes, cross_shapes),
        DECODER: _export(model, decoder, [ids, *past, *cross], {**inputs, **cross_shapes}, outputs),
    }
    return Graphs(files, [])


class _FunctionOfModel(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.forward = model, lambda *inputs: tuple(function(*inputs))


def _export(
    model: nn.Module,
    function: Callable[..., Any],
    example: list[Tensor],
    inputs: Shapes,
    outputs: Shapes,
) -> ir.Model:
    dynamic = {
        name: {axis: each for axis, each in enumerate(shape) if isinstance(each, str)}
        for name, shape in inputs.items()
    }
    torch.onnx.export(
        _FunctionOfModel(model, function).eval(),
        tuple(example),
        content := io.BytesIO(),  # type: ignore[arg-type]
        input_names=[*inputs],
        output_names=[*outputs],
        dynamic_axes=dynamic,
        opset_version=_OPSET,
        autograd_inlining=False,
        dynamo=False,
    )
    written = ir.from_proto(onnx.load_from_string(content.getvalue()))
    for node in written.graph:
        node.doc_string = None
        for value in node.outputs:
            value.type = value.shape = None
        if node.op_type == "MultiHeadAttention" and len(node.inputs) == 4:
            node.resize_inputs(6)  # The bias follows two inputs that are left out.
            node.replace_input_with(5, node.inputs[3])
            node.replace_input_with(3, None)
    for value in written.graph.outputs:
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(outputs[value.name])
    written.opset_imports.pop(DOMAIN, None)
    written.opset_imports[MICROSOFT] = 1
    return tidy(written)
