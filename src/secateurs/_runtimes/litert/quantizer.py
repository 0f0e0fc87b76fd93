"""int8 for LiteRT. Its own quantizer writes the file, from our weights, ranges and layers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from secateurs._data.calls import Call
from secateurs._extras import optional
from secateurs._runtimes.litert.convert import notes_on
from secateurs._runtimes.litert.graph import read_graph
from secateurs._runtimes.litert.session import LiteRtSession
from secateurs._runtimes.litert.writing import GraphFile
from secateurs._runtimes.onnxruntime.artifact import OnnxArtifact
from secateurs._runtimes.onnxruntime.quantize import int8
from secateurs._runtimes.onnxruntime.quantize.editing import array_of, tidy, values_of
from secateurs._runtimes.onnxruntime.quantize.quantizer import OnnxQuantizer
from secateurs._runtimes.onnxruntime.quantize.ranges import Ranges, clipped
from secateurs._runtimes.onnxruntime.quantize.smoothing import Smoothing
from secateurs._runtimes.protocol import Quantization


class LiteRtQuantizer(OnnxQuantizer):
    """Convolutions get static ranges, and matrix products a dynamic one for each row."""

    fuses_attention = False
    costly_gates = frozenset({"Sigmoid", "HardSigmoid"})

    def _read(self) -> ir.Model:
        model, self._file = read_graph(self._source.exported.file.read_bytes())
        return model

    def _int8_bits(self) -> int:
        return 8  # XNNPACK's products never saturate.

    def _smoothed(self, bits: int) -> Smoothing:
        return Smoothing({}, {})

    def _values(
        self, model: ir.Model, names: list[str], calls: Sequence[Call]
    ) -> Iterator[list[Tensor]]:
        graph = model.clone().graph
        gates = {x.name for x in graph if x.op_type == "Mul"}  # so that each gate has a tensor
        written, values = GraphFile(graph, self._file, gates), values_of(graph)
        places = [written.places[values[name].name] for name in names]
        written.main.outputs = [*dict.fromkeys([*written.main.outputs, *places])]
        session = LiteRtSession(written.to_bytes(), torch.get_num_threads())
        for feed in map(self._source.session().feed, calls):
            session.bound(feed)()
            found = (torch.from_numpy(session.interpreter.get_tensor(each)) for each in places)
            yield [each.movedim(-1, 1) if each.ndim == 4 else each for each in found]

    def _build(self, quantization: Quantization) -> OnnxArtifact:
        built = super()._build(quantization)
        return replace(
            built, exported=replace(built.exported, notes=(*notes_on(built.exported.file),))
        )

    def _write(self, model: ir.Model, quantization: Quantization, file: Path) -> None:
        convolutions, products = self._round_weights(model, quantization)
        graph = tidy(model).graph
        static = int8.static_nodes(graph, convolutions)
        ranges = clipped(self._extremes, quantization.clip) if static else {}
        for node in [x for x in static if x.name in convolutions]:
            # XNNPACK fuses padding into a convolution, unless the quantizing lies between them.
            pad = node.inputs[0].producer()
            if pad and pad not in static and self._is_padding(pad):
                static.append(pad)
                ranges[pad.inputs[0].name] = ranges[pad.outputs[0].name]
        written = GraphFile(graph, self._file, {node.name for node in static})
        ranges = _by_tensor(graph, written, ranges) | written.steps
        in_int8 = {
            written.name_of(x.outputs[0]) for x in static if x.outputs[0].name in written.places
        }
        dynamic = [x for x in graph if x.name in products or self._packs(x, quantization)]
        static_names = (in_int8 | {*written.steps}) & {*ranges}
        content = _quantized(
            written, static_names, {written.name_of(x.outputs[0]) for x in dynamic}, ranges
        )
        file.write_bytes(content)

    def _is_padding(self, node: ir.Node) -> bool:
        operator = self._file.operators.get(node.name)
        return bool(operator) and self._file.kind(operator) == "PAD"

    def _packs(self, node: ir.Node, quantization: Quantization) -> bool:
        """Whether it looks up rows of a table that is not protected."""
        if node.op_type != "EMBEDDING_LOOKUP" or not node.inputs[1].is_initializer():
            return False
        table, parameters = array_of(node.inputs[1]), self._source.model.named_parameters()
        kept = (
            x.detach().float().cpu() for key, x in parameters if key in quantization.float_layers
        )
        return not any(np.array_equal(each, table) for each in kept)


def _by_tensor(graph: ir.Graph, written: GraphFile, ranges: Ranges) -> Ranges:
    values = values_of(graph)
    return {
        written.name_of(values[name]): x for name, x in ranges.items() if name in written.places
    }


def _quantized(written: GraphFile, static: set[str], dynamic: set[str], ranges: Ranges) -> bytes:
    """Operators are chosen by the names of their outputs."""
    library = optional("ai_edge_quantizer.quantizer")
    kinds, quantizer = library.qtyping.TFLOperationName, library.Quantizer(written.to_bytes())
    if static:
        quantizer.add_static_config(f"^({'|'.join(static)});", kinds.ALL_SUPPORTED, 8, 8)
    if dynamic:
        quantizer.add_dynamic_config(f"^({'|'.join(dynamic)});", kinds.ALL_SUPPORTED, 8)
    for kind in (kinds.INPUT, kinds.OUTPUT):
        quantizer.update_quantization_recipe(".*", kind, None, library.AlgorithmName.NO_QUANTIZE)
    limits: dict[str, Any] = {
        name: {"min": np.array([low], np.float32), "max": np.array([high], np.float32)}
        for name, (low, high) in ranges.items()
    }
    result = quantizer.quantize(
        limits or None, enable_progress_bar=False, enable_progress_report=False
    )
    return bytes(result.quantized_model)
