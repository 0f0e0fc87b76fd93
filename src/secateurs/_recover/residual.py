"""Making a layer answer for the error of the residual sum that it feeds, not only for its own."""

import numpy as np
import torch
from torch import Tensor

from secateurs._structure.replay import Live, Program
from secateurs._structure.rules.reshapes import PERMUTATIONS, axis_order
from secateurs._structure.sites import Site
from secateurs._structure.tails import Tail, residual_tail
from secateurs._structure.trace import Value


def nearby_tail(program: Program, site: Site) -> Tail | None:
    """The sum, unless its other side has still to pass through layers that may change."""
    tail = residual_tail(program.trace, site.output)
    if tail is None:
        return None
    between = program.trace.nodes[site.node.index + 1 : tail.total.index]
    layers = {each.node for sites in program.layers.values() for each in sites}
    return tail if len(layers.intersection(between)) <= 1 else None


def skip_rows(site: Site, tail: Tail, skip: Tensor, rows: Tensor) -> Tensor:
    return site.output_rows(_pulled_back(tail, skip), rows).float()


def leverage(program: Program, site: Site, tail: Tail, live: Live) -> Tensor:
    """By output: how much the layer must move in order to move the sum by one."""
    like = program.tensor(site.weight, live)

    def through(fill: float) -> Tensor:
        start: dict[Value, Tensor] = {**live, site.output: like.new_full(site.output.shape, fill)}
        return program.peek([tail.branch], start)[tail.branch]

    first_row = torch.zeros(1, dtype=torch.long, device=like.device)
    gain = skip_rows(site, tail, through(1).float() - through(0).float(), first_row)
    # A channel that its norm has all but switched off should not be forced on by huge weights.
    return gain / (gain.square() + 1e-2 * gain.square().mean()).clamp_min(1e-30)


def _pulled_back(tail: Tail, tensor: Tensor) -> Tensor:
    """A tensor of the sum's shape, in the layout of the layer's output."""
    for node in reversed(tail.chain):
        if node.name in PERMUTATIONS:
            tensor = tensor.permute(*np.argsort(axis_order(node)).tolist())
        elif node.outputs[0].shape != node.inputs[0].shape and len(node.inputs) == 1:
            tensor = tensor.reshape(node.inputs[0].shape)
    return tensor
