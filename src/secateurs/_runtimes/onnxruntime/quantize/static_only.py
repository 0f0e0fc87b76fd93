"""int8 for runtimes without fast dynamic ranges, where matrix products get static ones too."""

from collections.abc import Sequence

import onnx_ir as ir

from secateurs._runtimes.onnxruntime.quantize import int8
from secateurs._runtimes.onnxruntime.quantize.quantizer import OnnxQuantizer
from secateurs._runtimes.onnxruntime.quantize.ranges import Ranges, clipped, observe_extremes
from secateurs._runtimes.protocol import Quantization


class StaticQuantizer(OnnxQuantizer):
    fuses_attention = False

    def suits(self, precision: str) -> bool:
        return any(layer.weight.nodes for layer in self.layers)

    def _with_int8_layers(
        self, model: ir.Model, convolutions: set[str], products: set[str], wanted: Quantization
    ) -> ir.Model:
        nodes = [node for node in model.graph if node.name in products]
        ranges = clipped(self._extremes, wanted.clip) if convolutions else {}
        if nodes:  # Smoothing has changed their inputs.
            names = {x.name for node in nodes for x in (node.inputs[0], node.outputs[0])}
            ranges |= clipped(observe_extremes(model, names, self._calls), wanted.clip)
        linked = int8.static_nodes(model.graph, convolutions)
        return self._statically(model, [*linked, *nodes], ranges, wanted.weight_bits)

    def _statically(
        self, model: ir.Model, nodes: Sequence[ir.Node], ranges: Ranges, bits: int
    ) -> ir.Model:
        return int8.statically(model, nodes, ranges, bits)


class TensorRtQuantizer(StaticQuantizer):
    """TensorRT takes only pairs of signed Q and DQ nodes without an offset, and float biases."""

    def _int8_bits(self) -> int:
        return 8

    def _statically(
        self, model: ir.Model, nodes: Sequence[ir.Node], ranges: Ranges, bits: int
    ) -> ir.Model:
        # It fuses what follows a layer, up to the next Q node.
        layers = [
            x for x in nodes if x.op_type in ("Conv", "MatMul") and x.outputs[0].name in ranges
        ]
        options = {"ActivationSymmetric": True, "QuantizeBias": False}
        return int8.with_qdq_nodes(model, {x.name for x in layers}, ranges, bits, True, options)

    def _store_tables(self, model: ir.Model, quantization: Quantization) -> None:
        """They stay in float, since no form that we pack them in is one of TensorRT's."""
