"""Quantizing one float ONNX file, in any precision and with any layers left in float."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto
from torch import Tensor

from secateurs._data.calls import Call
from secateurs._data.isolation import quiet
from secateurs._data.scratch import Scratch
from secateurs._data.spool import Spool
from secateurs._errors import summarise
from secateurs._fit.output_loss import output_loss
from secateurs._fit.statistics import LayerStatistics
from secateurs._fit.weight_types import WeightType
from secateurs._graph.onnx.interface import outline_of, restore_outline
from secateurs._graph.onnx.protos import subgraphs
from secateurs._runtimes.onnxruntime.artifact import OnnxArtifact
from secateurs._runtimes.onnxruntime.quantize import int8
from secateurs._runtimes.onnxruntime.quantize.attention import fuse_attention
from secateurs._runtimes.onnxruntime.quantize.control_flow import (
    branch_notes,
    dynamic_only_nodes,
    in_running_order,
)
from secateurs._runtimes.onnxruntime.quantize.equalization import equalize, find_groups
from secateurs._runtimes.onnxruntime.quantize.formats import choose_types, in_int8, size_in
from secateurs._runtimes.onnxruntime.quantize.graph import (
    add_constant,
    drop_unread_nodes,
    drop_unused,
    find_weights,
    pool_means,
    without,
)
from secateurs._runtimes.onnxruntime.quantize.half import overflowing_values, to_float16
from secateurs._runtimes.onnxruntime.quantize.large_files import byte_size, save_model
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer, match_layers
from secateurs._runtimes.onnxruntime.quantize.packing import pack, pack_lookups
from secateurs._runtimes.onnxruntime.quantize.preparing import prepared
from secateurs._runtimes.onnxruntime.quantize.projections import fuse_projections
from secateurs._runtimes.onnxruntime.quantize.ranges import (
    clipped,
    observe_channels,
    observe_extremes,
)
from secateurs._runtimes.onnxruntime.quantize.smoothing import (
    Smoothing,
    choose_smoothing,
    divide_inputs,
    input_of,
)
from secateurs._runtimes.onnxruntime.quantize.ties import Ties, find_ties, store_once
from secateurs._runtimes.onnxruntime.sessions import Session, write_calls
from secateurs._runtimes.onnxruntime.timing_process import TimedFile, in_new_process
from secateurs._runtimes.protocol import (
    DYNAMIC_INT8,
    FLOAT16,
    INT4,
    STATIC_INT8,
    LayerLoss,
    Quantization,
    QuantizationError,
)

_CLIPS = (0.003, 0.02, 0.08)
_LEAST_MACS = 0.1  # the share that one kind of layer must have to be worth quantizing


class OnnxQuantizer:
    """Builds quantized files from one float file. Without statistics, rounding is to nearest."""

    fuses_attention = True

    def __init__(
        self, source: OnnxArtifact, calls: Sequence[Call], statistics: Mapping[str, LayerStatistics]
    ) -> None:
        self._source, self._calls = source, [*chain(*map(source.predictor(False).parts, calls))]
        self._outline = outline_of(onnx.load(source.exported.file, load_external_data=False))
        self._model, self._shapes = prepared(source.exported)
        pool_means(self._model.graph, {name for name, x in self._shapes.items() if len(x) == 4})
        weights = find_weights(self._model.graph, [*source.model.parameters()])
        self.layers = match_layers(weights, source.model, self._calls[0], dict(statistics))
        self._floors: dict[str, float] = {}
        if groups := find_groups(self._model.graph, self.layers):
            names = {name for group in groups for name in group.tensors}
            extremes = observe_channels(self._model, names, self._calls, axis=1)
            self.layers, self._floors = equalize(self._model.graph, self.layers, groups, extremes)
        # A large table is kept out of the graph, which is copied and saved many times.
        self._lookups = [x for x in self._ties if x.weight.is_large_lookup and not self._ties[x]]
        self._model = without(self._model, {each.weight.name for each in self._lookups})
        for layer in self.layers:  # One node of the graph before would keep all of it in memory.
            layer.weight.nodes[:] = map(copy.deepcopy, layer.weight.nodes)
        self._dynamic_only = dynamic_only_nodes(self._model.graph)
        self._smoothing: dict[int, Smoothing] = {}
        self._built: dict[Quantization, OnnxArtifact] = {}
        self._rounded = Spool[Tensor]()  # by the index in `layers`

    def calibrate(self, wanted: Quantization) -> Quantization | None:
        # Weights without an 8-bit kernel, such as a subgraph's filters, can still be stored so.
        has_only_tables = self.layers and not any(each.weight.nodes for each in self.layers)
        saves_size = has_only_tables and wanted.precision == DYNAMIC_INT8 and wanted.most_bytes
        if not (self.suits(wanted.precision) or saves_size):
            return None
        if wanted.precision == FLOAT16:
            nodes = (
                (x.key, name)
                for x in self.layers
                for node in x.weight.nodes
                for name in (*node.input, *node.output)
            )
            overflowing = {key for key, name in nodes if name in self._overflowing}
            return replace(wanted, weight_bits=16, float_layers=wanted.float_layers | overflowing)
        overflows = self._source.target.portable or int8.products_overflow()
        best = replace(wanted, weight_bits=7 if overflows else 8)
        if wanted.precision != STATIC_INT8:
            return best
        # Ranges are clipped for as long as that brings the outputs closer to the float file's.
        expected = Spool.of(map(self._source.session().outputs, self._calls))

        def error(quantization: Quantization) -> float:
            outputs = map(self(quantization).session().outputs, self._calls)
            return sum(map(output_loss, expected, outputs, self._calls))

        least = error(best)
        for clip in _CLIPS:
            if (found := error(replace(best, clip=clip))) >= least:
                break
            best, least = replace(best, clip=clip), found
        return best

    def suits(self, precision: str) -> bool:
        """Return whether enough of the model's work is in layers that this precision quantizes."""
        total = sum(layer.macs for layer in self.layers)
        convolved = sum(layer.macs for layer in self.layers if layer.weight.is_convolution)
        if precision == STATIC_INT8:
            return convolved > _LEAST_MACS * total
        if precision == DYNAMIC_INT8:
            return total - convolved > _LEAST_MACS * total or bool(self._dynamic_only)
        return bool(self.layers)

    def __call__(self, quantization: Quantization) -> OnnxArtifact:
        if quantization not in self._built:
            self._built[quantization] = self._build(quantization)
        return self._built[quantization]

    def _build(self, quantization: Quantization) -> OnnxArtifact:
        notes = (*self._source.notes, *branch_notes(self._model.graph))
        exported = replace(self._source.exported, folder=Scratch(), notes=notes)
        model = copy.deepcopy(self._model)
        try:
            with quiet():
                if quantization.precision == FLOAT16:
                    model = self._in_float16(model, quantization)
                else:
                    convert = self._packed if quantization.precision == INT4 else self._in_int8
                    model = convert(model, quantization)
                    if self.fuses_attention:
                        fuse_attention(model.graph, self._shapes)
                        fuse_projections(model.graph, self._shapes)
                drop_unused(model.graph)
                restore_outline(model, self._outline)
                save_model(in_running_order(model), exported.file)
                self._try_out(exported.file, any(subgraphs(*model.graph.node)))
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise QuantizationError(
                f"The model cannot be quantized to {quantization.precision} ({summarise(error)})."
            ) from error
        is_int8 = quantization.precision in (STATIC_INT8, DYNAMIC_INT8)
        keys = frozenset(layer.key for layer in self.int8_layers(quantization) if is_int8)
        return replace(self._source, exported=exported, quantization=quantization, int8_layers=keys)

    def _try_out(self, file: Path, has_subgraphs: bool) -> None:
        """The runtime's optimizer can abort on a subgraph, so another process opens that first."""
        call, target = self._source.call, self._source.target
        if has_subgraphs and target.runtime == "onnxruntime":
            write_calls([call], inputs := (_scratch := Scratch()).path / "inputs.npz")
            in_new_process([TimedFile(str(file), {})], inputs, target.threads)
        Session(file, target).outputs(call)

    def int8_layers(self, quantization: Quantization) -> list[FileLayer]:
        """Return the layers that an int8 quantization multiplies in 8 bits."""
        return [
            layer
            for layer in self._allowed(quantization)
            if layer.weight.nodes
            and (quantization.precision == STATIC_INT8 or not layer.weight.is_convolution)
        ]

    def layer_losses(self, quantization: Quantization) -> list[LayerLoss]:
        if quantization.precision in (INT4, FLOAT16):  # Each weight's type is already chosen.
            return []
        known = self._smoothed(bits := quantization.weight_bits).losses
        layers = [each for each in self.int8_layers(quantization) if each.statistics]
        others = [each for each in layers if each not in known]
        ranges = clipped(self._extremes, quantization.clip) if others else {}
        known = {**known, **{x: int8.rounding_loss(x, ranges, bits) for x in others}}
        places = {node.name: number for number, node in enumerate(self._model.graph.node)}
        layers.sort(key=lambda each: places[each.weight.nodes[0].name])
        return [LayerLoss(each.key, known[each], each.macs) for each in layers]

    def _smoothed(self, bits: int) -> Smoothing:
        if bits not in self._smoothing:
            products = [
                layer
                for layer, tables in self._ties.items()
                if [node.op_type for node in layer.weight.nodes] == ["MatMul"] and not tables
            ]
            names = {*map(input_of, products)} - {
                each.name for each in self._model.graph.initializer
            }
            extremes = observe_channels(self._runnable(), names, self._calls) if names else {}
            self._smoothing[bits] = choose_smoothing(self._model.graph, products, extremes, bits)
        return self._smoothing[bits]

    def _runnable(self) -> ModelProto:
        """Return the float graph with its large tables, which are in 8 bits to save memory."""
        if not self._lookups:
            return self._model
        model = copy.deepcopy(self._model)
        self._add_lookups(model, {each: in_int8(each) for each in self._lookups})
        return model

    def _add_lookups(self, model: ModelProto, types: Mapping[FileLayer, WeightType]) -> None:
        for table in self._lookups:
            if table in types:
                pack_lookups(model.graph, table, types[table])
            else:
                add_constant(model.graph, table.weight.name, table.weight.values.numpy())

    def _allowed(self, quantization: Quantization) -> list[FileLayer]:
        """Return the layers that may be quantized. Tied layers stay in float together."""
        in_float = {
            layer
            for first, tables in self._ties.items()
            if any(
                quantization.float_layers.intersection(_names(each.key))
                for each in (first, *tables)
            )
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
        found = observe_extremes(self._runnable(), names, self._calls)
        return {
            name: ends.clip(min=self._floors.get(name, -np.inf)) for name, ends in found.items()
        }

    def _in_int8(self, model: ModelProto, quantization: Quantization) -> ModelProto:
        layers, bits = self.int8_layers(quantization), quantization.weight_bits
        allowed, smoothing = self._allowed(quantization), self._smoothed(bits)
        self._add_lookups(model, {x: in_int8(x) for x in self._lookups if x in allowed})
        divide_inputs(model.graph, smoothing, layers)
        for layer in layers:
            smooth, number = smoothing.of(layer), self.layers.index(layer)
            if layer.statistics and not self._rounded.has(number):
                self._rounded[number] = int8.rounded_weights(smooth, bits, bool(self._ties[layer]))
            if smooth is not layer or layer.statistics:
                rounded = self._rounded[number] if layer.statistics else None
                int8.set_weights(model.graph, smooth, rounded)
        nodes = [node for layer in layers for node in layer.weight.nodes]
        convolutions = {node.name for node in nodes if node.op_type == "Conv"}
        products = {node.name for node in nodes} - convolutions
        drop_unused(model.graph)
        model = self._with_int8_layers(model, convolutions, products, quantization)
        store_once(model.graph, self._ties)
        drop_unused(model.graph)
        left = {each.name for each in model.graph.initializer}
        rest = [x for x in allowed if x.weight.name in left and x not in layers]
        rest = [x for x in rest if x.weight.is_looked_up or quantization.most_bytes is not None]
        worth = {x: in_int8(x) for x in rest if size_in(x, in_int8(x)) < size_in(x, None)}
        pack(model.graph, worth, {}, fast=False)
        return model

    def _with_int8_layers(
        self,
        model: ModelProto,
        convolutions: set[str],
        products: set[str],
        quantization: Quantization,
    ) -> ModelProto:
        bits, in_float = quantization.weight_bits, quantization.float_layers
        if quantization.precision == DYNAMIC_INT8 and not any(
            "weight_ih" in key for key in in_float
        ):
            kept = {x.weight.name for x in {*self.layers} - {*self._allowed(quantization)}}
            products = products | {x for x, own in self._dynamic_only.items() if own not in kept}
        # Always dynamic: with a bias, a static product has its weights unpacked in every call.
        if products:
            model = int8.dynamically(model, products, bits)
        if convolutions:
            linked = int8.static_nodes(model.graph, convolutions)
            ranges = clipped(self._extremes, quantization.clip)
            model = int8.statically(model, linked, ranges, bits, pads=True)
        return model

    @cached_property
    def _overflowing(self) -> set[str]:
        return overflowing_values(self._runnable(), self._calls)

    def _in_float16(self, model: ModelProto, quantization: Quantization) -> ModelProto:
        self._add_lookups(model, {})
        allowed = self._allowed(quantization)
        kept = [node.name for x in self.layers if x not in allowed for node in x.weight.nodes]
        drop_unread_nodes((model := to_float16(model, self._overflowing, kept)).graph)
        return model

    def _packed(self, model: ModelProto, quantization: Quantization) -> ModelProto:
        allowed = self._allowed(quantization)
        stored, room = [layer for layer in allowed if layer in self._ties], quantization.most_bytes
        if room is not None:
            tied = [table for tables in self._ties.values() for table in tables]
            whole = byte_size(model) + sum(size_in(each, None) for each in self._lookups)
            room -= whole - sum(size_in(layer, None) for layer in (*stored, *tied))
        chosen = zip(stored, choose_types(stored, room), strict=True)
        types = {layer: kind for layer, kind in chosen if kind}
        self._add_lookups(model, types)
        types = {layer: kind for layer, kind in types.items() if layer not in self._lookups}
        pack(model.graph, types, self._ties, quantization.is_timed)
        store_once(model.graph, self._ties)
        return model


def _names(key: str) -> tuple[str, str]:
    """Return the layer's key, and that of its weight, which may hold several layers."""
    return key, key.partition("#")[0]
