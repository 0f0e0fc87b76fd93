"""Moving the outliers of a product's input into its weights (SmoothQuant; Xiao et al., 2023).

Dynamic int8 gives a whole tensor one range, so a few large channels cost all the others their
precision. Each channel is divided by a scale, and its weights are multiplied by it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from secateurs._runtimes.onnxruntime.quantize.editing import (
    GraphWriter,
    array_of,
    nodes_of,
    operands,
    stored_shape,
)
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer

_STRENGTHS: tuple[float, ...] = (0.35, 0.5, 0.65, 0.8)  # how much of the outliers the weights get
_AFTER_COMPENSATION = 0.5  # the share of the weights' rounding error that is left
_WORTH_A_NODE = 0.03  # the share of the whole loss that a Mul of its own must save
_SMALLEST_PEAK = 1e-3  # of a channel, relative to the largest


@dataclass(frozen=True)
class Smoothing:
    scales: Mapping[str, Tensor]  # by the name of the input
    losses: Mapping[FileLayer, float]  # predicted, with those scales

    def of(self, layer: FileLayer) -> FileLayer:
        """Return the layer as it is once its input is divided by the scales."""
        if layer not in self.losses or (scales := self.scales.get(input_of(layer))) is None:
            return layer
        weight = replace(layer.weight, values=layer.weight.values * scales[:, None])
        return replace(layer, weight=weight, input_scales=scales)


def input_of(layer: FileLayer) -> str:
    return layer.weight.nodes[0].inputs[0].name


def choose_smoothing(
    layers: Iterable[FileLayer], extremes: Mapping[str, np.ndarray], bits: int
) -> Smoothing:
    """`extremes` holds each channel's least and greatest value, as (2, examples, channels)."""
    readers = defaultdict(list)
    for layer in filter(lambda each: input_of(each) in extremes, layers):
        readers[input_of(layer)].append(layer)
    plain, best = {}, {}
    for name, own in readers.items():
        ends = torch.from_numpy(extremes[name])
        # Scales are judged on other examples than set them, since a rare channel's peak is luck.
        options = _candidate_scales(ends[:, ::2], own)
        others = ends[:, 1::2] if ends.shape[1] > 1 else ends
        losses = [[_loss(layer, others, scales, bits) for layer in own] for scales in options]
        number = int(np.nan_to_num(np.sum(losses, 1), nan=np.inf).argmin())
        plain[name], best[name] = losses[0], (_candidate_scales(ends, own)[number], losses[number])
    whole, chosen, predicted = sum(map(sum, plain.values())), {}, dict[FileLayer, float]()
    for name, (scales, after) in best.items():
        is_free = _norm_before([each.weight.nodes[0] for each in readers[name]]) is not None
        if sum(plain[name]) - sum(after) > (0 if is_free else _WORTH_A_NODE * whole):
            chosen[name] = scales
        predicted.update(zip(readers[name], after if name in chosen else plain[name], strict=True))
    return Smoothing(chosen, predicted)


def divide_inputs(graph: ir.Graph, smoothing: Smoothing, layers: Sequence[FileLayer]) -> None:
    """Scale these layers' inputs: in the norm that makes one if no other node reads it, or else by
    a Mul. Their weights must be set to match."""
    write, nodes = GraphWriter(graph, "smoothed"), nodes_of(graph)
    for name, scales in smoothing.scales.items():
        own = (x for x in layers if x in smoothing.losses and input_of(x) == name)
        if not (readers := [nodes[each.weight.nodes[0].name] for each in own]):
            continue
        if norm := _norm_before(readers):
            for place, vector in enumerate(norm.inputs[1:], 1):
                norm.replace_input_with(place, write.constant(array_of(vector) / scales.numpy()))
        else:
            smooth = write("Mul", readers[0].inputs[0], scales.reciprocal().numpy())
            for node in readers:
                node.replace_input_with(0, smooth)


def _norm_before(readers: list[ir.Node]) -> ir.Node | None:
    value = readers[0].inputs[0]
    is_private = all(node in readers or node.op_type == "Shape" for node in value.consumers())
    vectors = operands(value, "LayerNormalization")[1:]
    is_scalable = vectors and all(len(stored_shape(each)) == 1 for each in vectors)
    return value.producer() if is_private and is_scalable and not value.is_graph_output() else None


def _candidate_scales(ends: Tensor, layers: list[FileLayer]) -> list[Tensor]:
    """The first changes nothing."""
    inputs = ends.abs().amax((0, 1))
    inputs = inputs.clamp_min(inputs.median())  # A quiet channel may be loud on other examples.
    # Each output has a step of its own, so a weight counts relative to its output's largest.
    sizes = (layer.weight.values.abs() for layer in layers)
    weights = torch.stack([(x / x.amax(0).clamp_min(1e-30)).amax(1) for x in sizes]).amax(0)
    inputs, weights = (x.clamp_min(_SMALLEST_PEAK * x.max() + 1e-30) for x in (inputs, weights))
    options = [inputs**strength / weights ** (1 - strength) for strength in _STRENGTHS]
    return [torch.ones_like(inputs), *(each / each.median() for each in options)]


def _loss(layer: FileLayer, ends: Tensor, scales: Tensor, bits: int) -> float:
    """Predict the loss from rounding the inputs and the weights, both as uniform noise."""
    weight, importance = layer.weight.values * scales[:, None], layer.output_importance[0]
    energy = layer.input_energy[0] / scales.square()
    lows, highs = ends / scales
    steps = (highs.amax(1).clamp(min=0) - lows.amin(1).clamp(max=0)) / 255
    # A channel that is smaller than the step is lost, but no more than that.
    noise = (steps.square().mean() / 12).expand_as(energy)
    noise = noise.minimum(energy) if layer.statistics else noise
    weight_steps = weight.abs().amax(0) / (2 ** (bits - 1) - 1)
    by_weights = _AFTER_COMPENSATION * weight_steps.square() / 12 * energy.sum()
    return ((noise @ weight.square_() + by_weights) @ importance).item()
