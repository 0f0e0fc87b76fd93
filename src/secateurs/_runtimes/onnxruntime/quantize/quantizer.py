"""One float deployment, quantized by any recipe."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx
from onnx import ModelProto
from torch import Tensor

from secateurs._calibrate.statistics import LayerStatistics
from secateurs._data.calls import Call
from secateurs._data.isolation import quiet
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, summarise
from secateurs._runtimes.deployment import Deployment
from secateurs._runtimes.onnxruntime.quantize import int8
from secateurs._runtimes.onnxruntime.quantize.attention import declared_shapes, fuse_attention
from secateurs._runtimes.onnxruntime.quantize.formats import TABLES_IN_INT8, choose_formats, size_in
from secateurs._runtimes.onnxruntime.quantize.graph import drop_unused, find_weights, folded
from secateurs._runtimes.onnxruntime.quantize.layers import Layer, match_layers
from secateurs._runtimes.onnxruntime.quantize.packing import pack
from secateurs._runtimes.onnxruntime.quantize.ranges import clipped, observe_extremes
from secateurs._runtimes.onnxruntime.quantize.ties import Ties, find_ties, store_once
from secateurs._runtimes.onnxruntime.sessions import Session

STATIC, DYNAMIC, PACKED = "static int8", "dynamic int8", "int4"


class QuantizationError(SecateursError):
    """The runtime's quantizer or its kernels do not take this graph."""


@dataclass(frozen=True)
class Quantization:
    kind: str
    floats: frozenset[str] = frozenset()  # the keys of the layers that stay as they are
    weight_bits: int = 8
    clip: float = 0.0  # of static ranges
    most_bytes: float | None = None  # tables are packed too, if there is such a limit
    is_timed: bool = False


class Quantizer:
    def __init__(
        self, source: Deployment, calls: Sequence[Call], statistics: dict[str, LayerStatistics]
    ) -> None:
        """Without statistics, the result has the right size and speed but is rounded roughly."""
        assert source.exported is not None
        self._source, self._exported, self._calls = source, source.exported, calls
        self._model = folded(source.exported.file)
        self._shapes = declared_shapes(source.exported.file)
        weights = find_weights(self._model.graph)
        self.layers = match_layers(weights, source.model, calls[0], statistics)
        self._rounded: dict[Layer, Tensor] = {}

    @property
    def recurrent(self) -> set[str]:
        return {node.name for node in self._model.graph.node if node.op_type == "LSTM"}

    def __call__(self, recipe: Quantization) -> Deployment:
        exported = replace(self._exported, folder=Scratch())
        model = copy.deepcopy(self._model)
        try:
            with quiet():
                model = (self._packed if recipe.kind == PACKED else self._in_int8)(model, recipe)
                fuse_attention(model.graph, self._shapes)
                drop_unused(model.graph)
                onnx.save(model, exported.file)
                Session(exported.file, self._source.target).outputs(self._source.call)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise QuantizationError(
                f"The model cannot be quantized to {recipe.kind} ({summarise(error)})."
            ) from error
        return replace(self._source, exported=exported, is_quantized=True)

    def products(self, recipe: Quantization) -> list[Layer]:
        """The layers that an int8 recipe multiplies in 8 bits."""
        return [
            layer
            for layer in self._allowed(recipe)
            if layer.weight.nodes and (recipe.kind == STATIC or not layer.weight.is_convolution)
        ]

    def damages(self, recipe: Quantization) -> dict[Layer, float]:
        ranges, bits = clipped(self._extremes, recipe.clip), recipe.weight_bits
        return {
            layer: int8.damage(layer, ranges, bits, layer.weight.is_convolution)
            for layer in self.products(recipe)
            if layer.seen
        }

    def _allowed(self, recipe: Quantization) -> list[Layer]:
        """Return the layers that may be quantized. Tied layers stay in float together."""
        in_float = {
            layer
            for first, tables in self._ties.items()
            if any(recipe.floats.intersection(_names(each.key)) for each in (first, *tables))
            for layer in (first, *tables)
        }
        return [layer for layer in self.layers if layer not in in_float]

    @cached_property
    def _ties(self) -> Ties:
        return find_ties(self.layers)

    @cached_property
    def _extremes(self) -> dict[str, np.ndarray]:
        graph = self._model.graph
        layers = {node.name for layer in self.layers for node in layer.weight.nodes}
        names = {
            x for node in int8.static_nodes(graph, layers) for x in (*node.input, *node.output)
        }
        names -= {"", *(each.name for each in graph.initializer)}
        return observe_extremes(self._model, names, self._calls)

    def _in_int8(self, model: ModelProto, recipe: Quantization) -> ModelProto:
        layers, bits = self.products(recipe), recipe.weight_bits
        for layer in layers:
            if layer.seen:
                if layer not in self._rounded:
                    self._rounded[layer] = int8.rounded_weights(
                        layer, bits, bool(self._ties[layer])
                    )
                int8.set_weights(model.graph, layer, self._rounded[layer])
        nodes = [node for layer in layers for node in layer.weight.nodes]
        convolutions = {node.name for node in nodes if node.op_type == "Conv"}
        # Always dynamic: with a bias, a static product has its weights unpacked in every call.
        products = {node.name for node in nodes} - convolutions
        if recipe.kind == DYNAMIC and not any("weight_ih" in key for key in recipe.floats):
            products |= self.recurrent
        drop_unused(model.graph)
        if products:
            model = int8.dynamically(model, products, bits)
        if convolutions:
            linked = int8.static_nodes(model.graph, convolutions)
            model = int8.statically(model, linked, clipped(self._extremes, recipe.clip), bits)
        store_once(model.graph, self._ties)
        if recipe.most_bytes is not None:
            drop_unused(model.graph)
            left = {each.name for each in model.graph.initializer}
            rest = [x for x in self._allowed(recipe) if x.weight.name in left and x not in layers]
            worth = [x for x in rest if size_in(x, TABLES_IN_INT8) < size_in(x, None)]
            pack(model.graph, dict.fromkeys(worth, TABLES_IN_INT8), {}, fast=False)
        return model

    def _packed(self, model: ModelProto, recipe: Quantization) -> ModelProto:
        allowed = self._allowed(recipe)
        stored, room = [layer for layer in allowed if layer in self._ties], recipe.most_bytes
        if room is not None:
            tied = [table for tables in self._ties.values() for table in tables]
            room -= model.ByteSize() - sum(size_in(layer, None) for layer in (*stored, *tied))
        chosen = zip(stored, choose_formats(stored, room), strict=True)
        formats = {layer: form for layer, form in chosen if form}
        pack(model.graph, formats, self._ties, recipe.is_timed)
        store_once(model.graph, self._ties)
        return model


def _names(key: str) -> tuple[str, str]:
    """Of the layer, and of the weight that may hold several layers."""
    return key, key.partition("#")[0]
