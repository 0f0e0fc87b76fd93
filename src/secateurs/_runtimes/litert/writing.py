"""Writing a graph that was read from a .tflite file, and perhaps edited, as such a file again."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from secateurs._runtimes.litert.graph import TO_ONNX, TfliteFile, flatbuffers, shape_of, with_new
from secateurs._runtimes.litert.session import schema
from secateurs._runtimes.onnxruntime.quantize.editing import array_of, operands


class Writer:
    """Builds the main subgraph of a copy of a model. Tensors are given by their numbers."""

    def __init__(self, model: Any) -> None:
        self.main = with_new(model.subgraphs[0], tensors=[], operators=[])
        self.model = with_new(
            model,
            subgraphs=[self.main, *model.subgraphs[1:]],
            operatorCodes=[*model.operatorCodes],
            buffers=[*model.buffers],
        )
        self._buffers: dict[bytes, int] = {}

    def tensor(self, like: Any, name: str, values: np.ndarray | None = None) -> int:
        tensor = with_new(like, name=name.encode(), buffer=0)
        if values is not None:
            tensor.shape, tensor.buffer = [*values.shape], self.buffer(values.tobytes())
            tensor.shapeSignature = None
        self.main.tensors.append(tensor)
        return len(self.main.tensors) - 1

    def buffer(self, content: bytes) -> int:
        if content not in self._buffers:
            self._buffers[content] = len(self.model.buffers)
            data = np.frombuffer(content, np.uint8)
            self.model.buffers.append(with_new(schema().BufferT(), data=data))
        return self._buffers[content]

    def operator(
        self, kind: str, inputs: Sequence[int], output: int, options: str = "", **settings: Any
    ) -> int:
        code, codes = getattr(schema().BuiltinOperator, kind), self.model.operatorCodes
        if all(each.builtinCode != code for each in codes):
            numbers = {"builtinCode": code, "deprecatedBuiltinCode": min(code, 127)}
            codes.append(with_new(schema().OperatorCodeT(), **numbers))
        index = [each.builtinCode for each in codes].index(code)
        new = with_new(schema().OperatorT(), opcodeIndex=index, inputs=[*inputs], outputs=[output])
        if options:
            new.builtinOptionsType = getattr(schema().BuiltinOptions, options)
            new.builtinOptions = with_new(getattr(schema(), f"{options}T")(), **settings)
        self.main.operators.append(new)
        return output

    def to_bytes(self) -> bytes:
        model = self.model
        holders = [*(x for each in model.subgraphs for x in each.tensors), *(model.metadata or ())]
        used = {each.buffer for each in holders}
        buffers = [x if n in used else schema().BufferT() for n, x in enumerate(model.buffers)]
        return bytes(flatbuffers().convert_object_to_bytearray(with_new(model, buffers=buffers)))


class GraphFile(Writer):
    """A graph as a file. Each tensor has its value's name, unless it shares that of another.

    XNNPACK has no int8 hard-swish, so those among the `static` nodes are written in three steps.
    `steps` lists the new tensors of each, with their ranges.
    """

    def __init__(self, graph: ir.Graph, file: TfliteFile, static: Collection[str] = ()) -> None:
        super().__init__(file.model)
        self._file, self._static = file, static
        self.places: dict[str, int] = {}
        self.steps: dict[str, tuple[float, float]] = {}
        self.main.inputs = [*map(self._place, graph.inputs)]
        for node in graph:
            self._add(node)
        self.main.outputs = [*map(self._place, graph.outputs)]
        signature = file.model.signatureDefs[0]
        sides = {
            side: [with_new(x, tensorIndex=n) for x, n in zip(named, numbers, strict=False)]
            for side in ("inputs", "outputs")
            for named, numbers in [(getattr(signature, side), getattr(self.main, side))]
        }
        self.model.signatureDefs = [with_new(signature, **sides)]

    def name_of(self, value: ir.Value) -> str:
        return self.main.tensors[self.places[value.name]].name.decode()

    def _place(self, value: ir.Value | None, axes: Sequence[int] | None = None) -> int:
        if value is None:
            return -1
        if value.name not in self.places:
            array = array_of(value) if value.is_initializer() else None
            if array is not None and axes and value.name in self._file.tensors:
                array = array.transpose(np.argsort(axes))
            self.places[value.name] = self.tensor(self._like(value), value.name, array)
        return self.places[value.name]

    def _like(self, value: ir.Value) -> Any:
        """An edit adds only float constants, and operators that keep their input's shape."""
        if known := self._file.tensors.get(value.name):
            return known
        return self._like(maker.inputs[0]) if (maker := value.producer()) else schema().TensorT()

    def _add(self, node: ir.Node) -> None:
        x, y = node.inputs[0], node.outputs[0]
        if operator := self._file.operators.get(node.name):
            axes = TO_ONNX.get(self._file.kind(operator))
            inputs = [self._place(x, axes if n == 1 else None) for n, x in enumerate(node.inputs)]
            outputs = [*map(self._place, node.outputs)]
            self.main.operators.append(with_new(operator, inputs=inputs, outputs=outputs))
        elif node.op_type == "Clip":
            self.places[y.name] = self._place(x)
        elif node.op_type == "HardSigmoid":
            self._hard_sigmoid(node)
        elif node.inputs[1].is_initializer():  # which scales a gate's input
            self._scale(x, array_of(node.inputs[1]).flatten(), y)
        elif self._is_hard_swish(node):
            self.operator("HARD_SWISH", [self._place(x)], self._place(y))
        else:
            self.operator("MUL", [*map(self._place, node.inputs)], self._place(y), "MulOptions")

    def _is_hard_swish(self, product: ir.Node) -> bool:
        gated = [*operands(product.inputs[-1], "HardSigmoid")]
        return gated == [product.inputs[0]] and product.name not in self._static

    def _hard_sigmoid(self, node: ir.Node) -> None:
        x, y = node.inputs[0], node.outputs[0]
        if all(map(self._is_hard_swish, y.consumers())):
            return
        three, sixth = (
            self.tensor(schema().TensorT(), f"{y.name}_{n}", np.array(value, np.float32))
            for n, value in enumerate((3, 1 / 6))
        )
        rising = self.tensor(self._like(x), name := f"{y.name}_rising")
        relu6 = {"fusedActivationFunction": schema().ActivationFunctionType.RELU6}
        self.operator("ADD", [self._place(x), three], rising, "AddOptions", **relu6)
        self.operator("MUL", [rising, sixth], self._place(y), "MulOptions")
        if node.name in self._static:
            self.steps |= {name: (0, 6), y.name: (0, 1)}

    def _scale(self, x: ir.Value, scales: np.ndarray, y: ir.Value) -> None:
        """A depthwise convolution is faster than a product that broadcasts."""
        weight = self.tensor(schema().TensorT(), f"{y.name}_w", scales.reshape(1, 1, 1, -1))
        bias = self.tensor(schema().TensorT(), f"{y.name}_b", np.zeros_like(scales))
        assert len(shape_of(self._like(x))) == 4
        ones = dict.fromkeys(("strideW", "strideH", "depthMultiplier"), 1)
        inputs = self._place(x), weight, bias
        self.operator("DEPTHWISE_CONV_2D", inputs, self._place(y), "DepthwiseConv2DOptions", **ones)
