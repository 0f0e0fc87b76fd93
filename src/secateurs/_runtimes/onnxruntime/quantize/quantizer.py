"""Quantizing one float ONNX file, in any precision and with any layers left in float."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir as ir
from torch import Tensor

from secateurs._data.calls import Call
from secateurs._data.isolation import quiet
from secateurs._data.scratch import Scratch
from secateurs._data.spool import Spool
from secateurs._errors import summarise
from secateurs._fit.output_loss import output_loss
from secateurs._fit.statistics import LayerStatistics
from secateurs._runtimes.onnxruntime.artifact import OnnxArtifact
from secateurs._runtimes.onnxruntime.quantize import int8
from secateurs._runtimes.onnxruntime.quantize.attention import fuse_attention
from secateurs._runtimes.onnxruntime.quantize.control_flow import branch_notes
from secateurs._runtimes.onnxruntime.quantize.dynamic import dynamic_only_nodes, dynamically
from secateurs._runtimes.onnxruntime.quantize.editing import tidy
from secateurs._runtimes.onnxruntime.quantize.equalization import equalize, find_groups
from secateurs._runtimes.onnxruntime.quantize.files import save_model
from secateurs._runtimes.onnxruntime.quantize.formats import choose_types, in_int8, size_in
from secateurs._runtimes.onnxruntime.quantize.gates import gate_limits
from secateurs._runtimes.onnxruntime.quantize.half import overflowing_values, to_float16, touches
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer, match_layers
from secateurs._runtimes.onnxruntime.quantize.packing import pack
from secateurs._runtimes.onnxruntime.quantize.preparing import prepared
from secateurs._runtimes.onnxruntime.quantize.projections import fuse_projections
from secateurs._runtimes.onnxruntime.quantize.ranges import (
    clipped,
    observe_channels,
    observe_extremes,
    onnx_values,
)
from secateurs._runtimes.onnxruntime.quantize.smoothing import (
    Smoothing,
    choose_smoothing,
    divide_inputs,
    input_of,
)
from secateurs._runtimes.onnxruntime.quantize.ties import Ties, find_ties, store_once
from secateurs._runtimes.onnxruntime.quantize.unpadding import skip_padding
from secateurs._runtimes.onnxruntime.quantize.unpadding_check import Unpadding, checked_unpadding
from secateurs._runtimes.onnxruntime.quantize.unread_tokens import skip_unread_tokens
from secateurs._runtimes.onnxruntime.quantize.weights import find_weights, shift_outputs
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
    costly_gates = frozenset({"Sigmoid"})  # those whose input takes a further node to scale

    def __init__(
        self, source: OnnxArtifact, calls: Sequence[Call], statistics: Mapping[str, LayerStatistics]
    ) -> None:
        self._source, self._calls = source, [*chain(*map(source.predictor(False).parts, calls))]
        self._model = self._read()
        weights = find_weights(self._model.graph, [*source.model.parameters()])
        self.layers = match_layers(weights, source.model, self._calls[0], dict(statistics))
        self._limits = gate_limits(self._model.graph)
        if groups := find_groups(self.layers):
            names = {value.name for group in groups for value in group.tensors}
            extremes = observe_channels(self._model, names, self._calls, 1, self._values)
            self.layers, limits = equalize(self.layers, groups, extremes, self.costly_gates)
            self._limits |= limits
        self._dynamic_only = dynamic_only_nodes(self._model.graph)
        self._smoothing: dict[int, Smoothing] = {}
        self._built: dict[Quantization, OnnxArtifact] = {}
        self._rounded = Spool[list[Tensor]]()  # by the index in `layers`

    def _read(self) -> ir.Model:
        model, self._shapes, self._outline = prepared(self._source.exported)
        skips = skip_unread_tokens(model.graph, self._shapes)
        self._source = replace(self._source, skips_unread_tokens=skips)
        return model

    def _values(
        self, model: ir.Model, names: list[str], calls: Sequence[Call]
    ) -> Iterator[list[Tensor]]:
        return onnx_values(model, names, calls)

    def _int8_bits(self) -> int:
        return 7 if self._source.target.portable or int8.products_overflow() else 8

    def calibrate(self, wanted: Quantization) -> Quantization | None:
        # Weights without an 8-bit kernel, such as a subgraph's filters, can still be stored so.
        has_only_tables = self.layers and not any(each.weight.nodes for each in self.layers)
        saves_size = has_only_tables and wanted.precision == DYNAMIC_INT8 and wanted.most_bytes
        if not (self.suits(wanted.precision) or saves_size):
            return None
        if wanted.precision == FLOAT16:
            nodes = ((x.key, node) for x in self.layers for node in x.weight.nodes)
            overflowing = {key for key, node in nodes if touches(node, self._overflowing)}
            return replace(wanted, weight_bits=16, float_layers=wanted.float_layers | overflowing)
        best = replace(wanted, weight_bits=self._int8_bits())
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
        if quantization.precision != FLOAT16 and self._unpadding:
            notes += self._unpadding.notes
        exported = replace(self._source.exported, folder=Scratch(), notes=notes)
        model = self._model.clone()  # which shares the weights
        try:
            with quiet():
                self._write(model, quantization, exported.file)
                self._try_out(exported.file, bool([*self._model.graph.subgraphs()]))
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise QuantizationError(
                f"The model cannot be quantized to {quantization.precision} ({summarise(error)})."
            ) from error
        is_int8 = quantization.precision in (STATIC_INT8, DYNAMIC_INT8)
        keys = frozenset(layer.key for layer in self.int8_layers(quantization) if is_int8)
        return replace(self._source, exported=exported, quantization=quantization, int8_layers=keys)

    def _write(self, model: ir.Model, quantization: Quantization, file: Path) -> None:
        if quantization.precision == FLOAT16:
            model = self._in_float16(model, quantization)
        else:
            convert = self._packed if quantization.precision == INT4 else self._in_int8
            model = convert(model, quantization)
            for fuse in (fuse_attention, fuse_projections) * self.fuses_attention:
                fuse(tidy(model), self._shapes)
            if self._unpadding:
                skip_padding(tidy(model).graph, self._shapes, self._unpadding.mask)
        save_model(tidy(model), file, self._outline)

    @cached_property
    def _unpadding(self) -> Unpadding | None:
        if not self.fuses_attention:
            return None
        return checked_unpadding(self._source, self._model, self._shapes)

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
        places = {node.name: number for number, node in enumerate(self._model.graph)}
        layers.sort(key=lambda each: places[each.weight.nodes[0].name])
        return [LayerLoss(each.key, known[each], each.macs) for each in layers]

    def _smoothed(self, bits: int) -> Smoothing:
        if bits not in self._smoothing:
            products = [
                layer
                for layer, tables in self._ties.items()
                if [node.op_type for node in layer.weight.nodes] == ["MatMul"] and not tables
            ]
            names = {*map(input_of, products)} - {*self._model.graph.initializers}
            extremes = observe_channels(self._model, names, self._calls) if names else {}
            self._smoothing[bits] = choose_smoothing(products, extremes, bits)
        return self._smoothing[bits]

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
        layers = {node.name for layer in self.layers for node in layer.weight.nodes}
        nodes = int8.static_nodes(self._model.graph, layers)
        values = (x for node in nodes for x in (*node.inputs, *node.outputs) if x and x.name)
        names = {each.name for each in values if not each.is_initializer()}
        found = observe_extremes(self._model, names, self._calls, self._values)
        return {name: x.clip(*self._limits.get(name, (-np.inf, None))) for name, x in found.items()}

    def _in_int8(self, model: ir.Model, quantization: Quantization) -> ir.Model:
        convolutions, products = self._round_weights(model, quantization)
        model = self._with_int8_layers(tidy(model), convolutions, products, quantization)
        self._store_tables(model, quantization)
        return model

    def _round_weights(
        self, model: ir.Model, quantization: Quantization
    ) -> tuple[set[str], set[str]]:
        """Put the weights on the grid, and return the names of the convolutions and products."""
        layers, bits = self.int8_layers(quantization), quantization.weight_bits
        divide_inputs(model.graph, self._smoothed(bits), layers)
        for layer in layers:
            value = model.graph.initializers[layer.weight.name]
            # One layer's float weights are made at a time, as it is quantized.
            values, shape = partial(self._int8_weights, layer, bits), value.const_value.shape
            value.const_value = ir.LazyTensor(values, ir.DataType.FLOAT, shape)
            for node in value.consumers() if layer.statistics else ():
                shift_outputs(node, self._rounding(layer, bits)[1])
        nodes = [node for layer in layers for node in layer.weight.nodes]
        convolutions = {node.name for node in nodes if node.op_type == "Conv"}
        return convolutions, {node.name for node in nodes} - convolutions

    def _store_tables(self, model: ir.Model, quantization: Quantization) -> None:
        store_once(model.graph, self._ties)
        left, layers = tidy(model).graph.initializers, self.int8_layers(quantization)
        rest = [x for x in self._allowed(quantization) if x.weight.name in left and x not in layers]
        rest = [x for x in rest if x.weight.is_looked_up or quantization.most_bytes is not None]
        worth = {x: in_int8(x) for x in rest if size_in(x, in_int8(x)) < size_in(x, None)}
        pack(model.graph, worth, {}, fast=False)

    def _int8_weights(self, layer: FileLayer, bits: int) -> ir.Tensor:
        if layer.statistics:
            return ir.Tensor(layer.weight.shaped(self._rounding(layer, bits)[0]))
        return ir.Tensor(self._smoothed(bits).of(layer).weight.values.numpy())

    def _rounding(self, layer: FileLayer, bits: int) -> list[Tensor]:
        """Return the rounded matrix, and the change of the bias that undoes its mean effect."""
        if not self._rounded.has(number := self.layers.index(layer)):
            smooth = self._smoothed(bits).of(layer)
            matrix = int8.rounded_weights(smooth, bits, bool(self._ties[layer]))
            self._rounded[number] = [matrix, smooth.mean_effect(smooth.weight.matrix - matrix)]
        return self._rounded[number]

    def _with_int8_layers(
        self, model: ir.Model, convolutions: set[str], products: set[str], wanted: Quantization
    ) -> ir.Model:
        is_recurrent_kept = any("weight_ih" in key for key in wanted.float_layers)
        if wanted.precision == DYNAMIC_INT8 and not is_recurrent_kept:
            kept = {x.weight.name for x in {*self.layers} - {*self._allowed(wanted)}}
            products = products | {x for x, own in self._dynamic_only.items() if own not in kept}
        # Always dynamic: with a bias, a static product has its weights unpacked in every call.
        dynamically(model.graph, products, wanted.weight_bits)
        if not convolutions:
            return model
        linked = int8.static_nodes(tidy(model).graph, convolutions)
        ranges = clipped(self._extremes, wanted.clip)
        return int8.statically(model, linked, ranges, wanted.weight_bits, pads=True)

    @cached_property
    def _overflowing(self) -> set[str]:
        return overflowing_values(self._model, self._calls)

    def _in_float16(self, model: ir.Model, quantization: Quantization) -> ir.Model:
        allowed = self._allowed(quantization)
        kept = [node.name for x in self.layers if x not in allowed for node in x.weight.nodes]
        return to_float16(model, self._overflowing, kept)

    @cached_property
    def _float_size(self) -> int:
        save_model(self._model, (scratch := Scratch()).path / "model.onnx", self._outline)
        return sum(each.stat().st_size for each in scratch.path.iterdir())

    def _packed(self, model: ir.Model, quantization: Quantization) -> ir.Model:
        allowed = self._allowed(quantization)
        stored, room = [layer for layer in allowed if layer in self._ties], quantization.most_bytes
        if room is not None:
            tied = [table for tables in self._ties.values() for table in tables]
            room -= self._float_size - sum(size_in(layer, None) for layer in (*stored, *tied))
        chosen = zip(stored, choose_types(stored, room), strict=True)
        pack(
            model.graph, {x: kind for x, kind in chosen if kind}, self._ties, quantization.is_timed
        )
        store_once(model.graph, self._ties)
        return model


def _names(key: str) -> tuple[str, str]:
    """Return the layer's key, and that of its weight, which may hold several layers."""
    return key, key.partition("#")[0]
