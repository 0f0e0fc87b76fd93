"""Moving the outliers of a product's input into its weights (SmoothQuant; Xiao et al., 2023).

Dynamic int8 gives a whole tensor one range, so a few large channels cost all the others their
precision. Each channel is divided by a scale, and its weights are multiplied by it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from onnx import GraphProto, NodeProto, helper, numpy_helper
from torch import Tensor

from secateurs._graph.onnx.protos import replace_all
from secateurs._runtimes.onnxruntime.quantize.graph import add_constant, users_of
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
    return layer.weight.nodes[0].input[0]


def choose_smoothing(
    graph: GraphProto, layers: Iterable[FileLayer], extremes: Mapping[str, np.ndarray], bits: int
) -> Smoothing:
    """`extremes` holds each channel's least and greatest value, as (2, examples, channels)."""
    readers, users = defaultdict(list), users_of(graph)
    for layer in filter(lambda each: input_of(each) in extremes, layers):
        readers[input_of(layer)].append(layer)
    plain, best = {}, {}
    for name, own in readers.items():
        ends = torch.from_numpy(extremes[name])
        options = [torch.ones(ends.shape[2]), *_candidate_scales(ends, own)]
        losses = [[_loss(layer, ends, scales, bits) for layer in own] for scales in options]
        number = int(np.nan_to_num(np.sum(losses, 1), nan=np.inf).argmin())
        plain[name], best[name] = losses[0], (options[number], losses[number])
    whole, chosen, predicted = sum(map(sum, plain.values())), {}, dict[FileLayer, float]()
    for name, (scales, after) in best.items():
        is_free = _norm_before(graph, name, users[name], _nodes_of(readers[name])) is not None
        if sum(plain[name]) - sum(after) > (0 if is_free else _WORTH_A_NODE * whole):
            chosen[name] = scales
        predicted.update(zip(readers[name], after if name in chosen else plain[name], strict=True))
    return Smoothing(chosen, predicted)


def divide_inputs(graph: GraphProto, smoothing: Smoothing, layers: Sequence[FileLayer]) -> None:
    """Scale these layers' inputs: in the norm that makes one if no other node reads it, or else by
    a Mul. Their weights must be set to match."""
    users, stored = users_of(graph), {each.name: each for each in graph.initializer}
    before: dict[str, NodeProto] = {}  # by the name of a node, the Mul that precedes it
    for name, scales in smoothing.scales.items():
        readers = _nodes_of(x for x in layers if x in smoothing.losses and input_of(x) == name)
        if norm := _norm_before(graph, name, users[name], readers):
            for place in range(1, len(norm.input)):
                values = numpy_helper.to_array(stored[norm.input[place]]) / scales.numpy()
                norm.input[place] = add_constant(graph, f"{name}_smoothed{place}", values)
        elif nodes := [node for node in users[name] if node.name in readers]:
            factors = add_constant(graph, f"{name}_factors", scales.reciprocal().numpy())
            smooth = f"{name}_smoothed"
            before[nodes[0].name] = helper.make_node("Mul", [name, factors], [smooth], smooth)
            for node in nodes:
                node.input[0] = smooth
    replace_all(graph.node, [x for node in graph.node for x in (before.get(node.name), node) if x])


def _nodes_of(layers: Iterable[FileLayer]) -> set[str]:
    return {layer.weight.nodes[0].name for layer in layers}


def _norm_before(
    graph: GraphProto, name: str, users: list[NodeProto], readers: set[str]
) -> NodeProto | None:
    is_private = all(node.name in readers or node.op_type == "Shape" for node in users)
    if not (readers and is_private) or any(each.name == name for each in graph.output):
        return None
    vectors = {each.name for each in graph.initializer if len(each.dims) == 1}
    norms = (node for node in graph.node if node.op_type == "LayerNormalization")
    return next((x for x in norms if x.output[0] == name and vectors >= {*x.input[1:]}), None)


def _candidate_scales(ends: Tensor, layers: list[FileLayer]) -> list[Tensor]:
    inputs = ends.abs().amax((0, 1))
    # Each output has a step of its own, so a weight counts relative to its output's largest.
    sizes = (layer.weight.values.abs() for layer in layers)
    weights = torch.stack([(x / x.amax(0).clamp_min(1e-30)).amax(1) for x in sizes]).amax(0)
    inputs, weights = (x.clamp_min(_SMALLEST_PEAK * x.max() + 1e-30) for x in (inputs, weights))
    options = [inputs**strength / weights ** (1 - strength) for strength in _STRENGTHS]
    return [each / each.median() for each in options]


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
