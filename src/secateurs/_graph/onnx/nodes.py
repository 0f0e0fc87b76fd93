"""One node of a graph as a module, which holds that node's weights and integers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnx import NodeProto, TensorProto, numpy_helper
from torch import Tensor, nn

from secateurs._graph.onnx.opaque import packed, run_opaque
from secateurs._graph.onnx.operators import (
    OPERATORS,
    SCALARS,
    SETTINGS,
    TAKE_NUMBERS,
    Unsupported,
    require,
    same_padding,
    torch_padding,
)
from secateurs._graph.onnx.protos import attributes_of, inputs_of
from secateurs._graph.onnx.sizes import MOST_SIZES, ON_SIZES, Sizes

Operand = Tensor | Sizes | None
_ONLY_STORED = torch.uint16, torch.uint32, torch.uint64  # torch cannot compute with them


def plain_attributes(node: NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, TensorProto):
            return torch.tensor(numpy_helper.to_array(value))
        return value.decode() if isinstance(value, bytes) else value

    return {name: plain(value) for name, value in attributes_of(node).items()}


def is_sizes(constant: Tensor) -> bool:
    return constant.dtype == torch.long and constant.ndim < 2 and constant.numel() <= MOST_SIZES


class NodeModule(nn.Module):
    """Runs one node on its inputs that are not constant. Several outputs come as a tuple."""

    def __init__(
        self, node: NodeProto, constants: Mapping[str, Tensor], opsets: dict[str, int]
    ) -> None:
        super().__init__()
        is_standard = node.domain in ("", "ai.onnx")
        self.kind = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
        self.options = plain_attributes(node) if self.kind in (*OPERATORS, "Shape") else {}
        self._content, self._count = packed(node, opsets), len([*filter(None, node.output)])
        if self.kind == "Split":
            self.options["num_outputs"] = self._count
        # For each input: an attribute, "" if it is left out, or "given".
        self._sources: list[str] = []
        self._scalars: set[str] = set()
        for place, name in enumerate(inputs_of(node)):
            self._sources.append(f"input{place}" if name in constants else name and "given")
            if name in constants:
                self._hold(place, constants[name])
        # The entries of a computed shape that are constant, or 0. They can follow a cut.
        self.sizes: list[int] = []

    def _hold(self, place: int, constant: Tensor) -> None:
        name, is_setting = f"input{place}", place in SETTINGS.get(self.kind, ())
        is_statistic = self.kind == "BatchNormalization" and place in (3, 4)
        if is_sizes(constant):
            setattr(self, name, constant.flatten().tolist())
            self._scalars.update([name] * (constant.ndim == 0))
        elif isinstance(constant, nn.Parameter) and not (is_setting or is_statistic):
            self.register_parameter(name, constant)
        else:
            self.register_buffer(name, constant.data)
            if is_setting or (constant.ndim == 0 and place in TAKE_NUMBERS.get(self.kind, ())):
                setattr(self, f"{name}_as_numbers", constant.tolist())

    def extra_repr(self) -> str:
        return self.kind

    def forward(self, *given: Operand, batches: int = 1) -> Any:
        """With several `batches`, a shape that was fixed for one example begins with that many."""
        remaining = iter(given)
        inputs = [
            next(remaining) if x == "given" else self._held(x) if x else None for x in self._sources
        ]
        if self.kind in ("Reshape", "Expand") and isinstance(shape := inputs[1], Sizes):
            values = [*shape.values]
            if len(self.sizes) == len(values):
                values = [a or b for a, b in zip(self.sizes, values, strict=True)]
            if batches > 1 and values[:1] == [1] and isinstance(inputs[0], Tensor):
                values[0] = batches
            inputs[1] = Sizes(values)
        if self.kind == "Shape" and inputs[0] is not None:
            x = inputs[0]
            lengths = [len(x.values)] * (not x.is_scalar) if isinstance(x, Sizes) else [*x.shape]
            return Sizes(lengths[self.options.get("start", 0) : self.options.get("end")])
        is_on_sizes = self.kind in ON_SIZES and not any(isinstance(x, Tensor) for x in inputs)
        if is_on_sizes and (found := ON_SIZES[self.kind](*inputs, **self.options)) is not None:
            return found
        with suppress(Unsupported):
            require(self.kind in OPERATORS and (self._count == 1 or self.kind == "Split"))
            require(not any(isinstance(x, Tensor) and x.dtype in _ONLY_STORED for x in inputs))
            arguments = [self._argument(place, inputs) for place in range(len(inputs))]
            found = OPERATORS[self.kind](*arguments, **self.options)
            return found[0] if self.kind == "Split" and self._count == 1 else found
        outputs = run_opaque(self._content, [as_tensor(x) for x in inputs if x is not None])
        return tuple(outputs) if self._count > 1 else outputs[0]

    def _held(self, name: str) -> Operand:
        value = getattr(self, name)
        return Sizes(value, name in self._scalars) if isinstance(value, list) else value

    def _argument(self, place: int, inputs: Sequence[Operand]) -> Any:
        value, numbers = inputs[place], getattr(self, f"input{place}_as_numbers", None)
        if value is None:
            return None
        if isinstance(value, Sizes):
            numbers = value.values[0] if value.is_scalar else value.values
        if place in SETTINGS.get(self.kind, ()):
            require(numbers is not None)
            # Files give one number as a vector of one, and the other way round.
            if place in SCALARS.get(self.kind, ()):
                return np.ravel(numbers).item() if isinstance(numbers, list) else numbers
            return numbers if isinstance(numbers, list) else [numbers]
        if place in TAKE_NUMBERS.get(self.kind, ()) and isinstance(numbers, int | float):
            other = 1 - place
            if self._sources[other] == "given" and isinstance(inputs[other], Tensor):
                return numbers
        return as_tensor(value)


def as_tensor(value: Tensor | Sizes) -> Tensor:
    return value.tensor() if isinstance(value, Sizes) else value


class Table(nn.Embedding):
    """Like Gather, it counts a negative index from the end."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_tracing():  # Either exporter is to write a plain Gather again.
            return self.weight[input]
        if not torch.compiler.is_exporting():
            input = input.where(input >= 0, input + len(self.weight))
        return super().forward(input)


class Padded(nn.Module):
    """A convolution whose padding differs between its ends, or depends on the input's size."""

    def __init__(self, layer: Any, pads: list[int], auto_pad: str) -> None:
        super().__init__()
        self.layer, self._pads, self._auto_pad = layer, pads, auto_pad
        self._kernel = layer.kernel_size, layer.stride, layer.dilation

    def forward(self, x: Tensor) -> Tensor:
        pads = self._pads
        if self._auto_pad.startswith("SAME"):
            pads = same_padding(x.shape[2:], *self._kernel, self._auto_pad)
        return self.layer(F.pad(x, torch_padding(pads)))


def layer_for(
    node: NodeProto, constants: Mapping[str, Tensor], bias: Tensor | None
) -> nn.Module | None:
    """Return the node as one of torch's layers, which can also be factored. It takes one input."""
    first, *others = [constants.get(name) for name in node.input if name] or [None]
    if node.op_type == "Gather":
        is_lookup = others[0] is None and not attributes_of(node).get("axis")
        if is_lookup and isinstance(first, nn.Parameter) and first.ndim == 2 and len(first) > 1:
            return _with(Table(len(first), first.shape[1], device="meta"), first, None)
    if node.op_type not in ("MatMul", "Gemm", "Conv", "ConvTranspose") or first is not None:
        return None
    weight, options = others[0], plain_attributes(node)
    if weight is None or not weight.is_floating_point() or any(x is None for x in others):
        return None
    bias = others[1] if len(others) > 1 else bias
    if "Conv" in node.op_type:
        return _convolution(node.op_type, weight, bias, options)
    is_plain = not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1
    if weight.ndim != 2 or not is_plain:
        return None
    matrix = weight if options.get("transB") else weight.data.mT.contiguous()
    if bias is not None and bias.shape != matrix.shape[:1]:
        return None
    return _with(nn.Linear(matrix.shape[1], len(matrix), bias is not None, "meta"), matrix, bias)


def _convolution(
    kind: str, weight: Tensor, bias: Tensor | None, options: dict[str, Any]
) -> nn.Module | None:
    rank, groups = weight.ndim - 2, options.get("group", 1)
    pads, auto_pad = options.get("pads", [0] * 2 * rank), options.get("auto_pad", "NOTSET")
    is_even = pads[:rank] == pads[rank:] and not auto_pad.startswith("SAME")
    settings = {
        "kernel_size": tuple(weight.shape[2:]),
        "stride": tuple(options.get("strides", [1] * rank)),
        "padding": tuple(pads[:rank]) if is_even else 0,
        "dilation": tuple(options.get("dilations", [1] * rank)),
    }
    channels = weight.shape[1] * groups, len(weight)
    if kind == "ConvTranspose":
        if not is_even or "output_shape" in options:
            return None
        channels = channels[::-1]
        settings["output_padding"] = tuple(options.get("output_padding", [0] * rank))
    layer_class = getattr(nn, f"{kind}{rank}d")
    empty = layer_class(*channels, groups=groups, bias=bias is not None, device="meta", **settings)
    layer = _with(empty, weight, bias)
    return layer if is_even else Padded(layer, pads, auto_pad)


def _with(layer: Any, weight: Tensor, bias: Tensor | None) -> nn.Module:
    layer.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias.data.clone())
    return layer
