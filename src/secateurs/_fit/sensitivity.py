"""How strongly the model's outputs respond to each layer's output, row by row.

One backward pass starts from a random direction of the outputs. The squared gradient at a layer is
then an unbiased estimate of the loss that a small error there would cause.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from secateurs._data.calls import Call
from secateurs._errors import SecateursError
from secateurs._fit.output_loss import random_direction
from secateurs._graph.trace.nodes import Value
from secateurs._graph.trace.replay import Program
from secateurs._graph.trace.sites import Site


@dataclass(frozen=True)
class Observation:
    """The activations and the gradient of one call of a layer, on one batch."""

    input: Tensor
    output: Tensor
    skip: Tensor | None  # the other operand of the residual sum that it feeds
    gradient: Tensor  # at its output


def observe(program: Program, call: Call, layers: Collection[str]) -> dict[Site, Observation]:
    """Run the model forward and backward, and record every call of the given layers."""
    sites = {site.node: (key, site) for key in layers for site in program.layers[key]}
    sums = defaultdict(list)
    for site, tail in program.tails.items():
        if site.node in sites:
            sums[tail.total].append((site, tail.skip))
    inputs, results, skips, edges, last = {}, {}, {}, {}, None
    live = program.start(call)

    def saved(value: Value) -> Tensor:
        tensor = program.tensor(value, live).detach()
        return tensor.clone() if value in program.trace.overwritten else tensor

    with torch.enable_grad():
        for node in program.trace.nodes:
            skips.update({site: saved(skip) for site, skip in sums.get(node, ()) if skip})
            if node.name == "detach" and node.inputs[0] in live:
                live[node.outputs[0]] = live[node.inputs[0]]
            else:
                program.step(node, live)
            if node in sites:
                key, site = sites[node]
                last = live[site.output]
                _require_finite(last, f"the layer '{key}'")
                inputs[site], results[site] = saved(site.input), saved(site.output)
                if not last.requires_grad or site.output in program.trace.overwritten:
                    last = live[site.output] = last + last.new_zeros((), requires_grad=True)
                edges[site] = get_gradient_edge(last)
            program.forget(node, live)
        if last is None:
            return {}
        outputs = [program.tensor(value, live) for value in program.trace.outputs]
        # Outputs such as an argmax have no gradient, so the last layer's output is used instead.
        outputs = [each for each in outputs if each.requires_grad and each.numel()] or [last]
        directions = [_direction(each.detach(), call) for each in outputs]
        try:
            found = torch.autograd.grad(outputs, [*edges.values()], directions, allow_unused=True)
            gradients = [
                torch.zeros_like(results[site]) if each is None else each
                for site, each in zip(edges, found, strict=True)
            ]
        except RuntimeError:
            # Code written for inference alone may have no backward pass. All rows then count alike.
            gradients = [
                torch.randn_like(y) / _input_norm(inputs[s], y) for s, y in results.items()
            ]
    return {
        site: Observation(inputs[site], results[site], skips.get(site), gradient)
        for site, gradient in zip(edges, gradients, strict=True)
    }


def _input_norm(x: Tensor, output: Tensor) -> Tensor:
    return x.float().square().mean().mul(output.numel()).sqrt().clamp_min(1e-12)


def _direction(output: Tensor, call: Call) -> Tensor:
    if output.isnan().any():
        _require_finite(output, "the model's output")
    return random_direction(output, call)


def _require_finite(tensor: Tensor, where: str) -> None:
    if not tensor.detach().sum(dtype=torch.float32).isfinite():
        raise SecateursError(
            f"The activations of {where} hold NaN or infinite values on some examples. "
            "Check the data for such values, and that it is scaled as the model expects."
        )
