"""Operators that reorder, split, merge or repeat axes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from secateurs._graph.rules.labels import Axis
from secateurs._graph.rules.operators.step import Axes, RuleStep, rule
from secateurs._graph.trace.nodes import Node

RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
PERMUTATIONS = ("permute", "transpose", "t")


@rule(*RESHAPES)
def reshape(step: RuleStep) -> Axes:
    before, after = step.input.shape, step.output.shape
    axes: Axes = [None] * len(after)
    if math.prod(before) != math.prod(after) or 0 in before:
        step.pin(step.axes())
        return axes
    for sources, targets in _runs(before, after):
        whole = _merged(step, [step.axes()[dim] for dim in sources], [before[d] for d in sources])
        lengths = [after[dim] for dim in targets]
        if len(targets) == 1:
            axes[targets[0]] = whole
        elif whole is not None:
            for dim in targets:
                axes[dim] = step.fresh(after[dim])
            step.product(whole, [axes[dim] for dim in targets], lengths)
    return axes


def _runs(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of axes that hold equally many elements, without axes of length 1."""
    sources, targets = ([d for d, n in enumerate(shape) if n > 1] for shape in (before, after))
    while sources:
        taken, given = [sources.pop(0)], [targets.pop(0)]
        while gap := math.prod(before[d] for d in taken) - math.prod(after[d] for d in given):
            if gap < 0:
                taken.append(sources.pop(0))
            else:
                given.append(targets.pop(0))
        yield taken, given


def _merged(step: RuleStep, factors: Axes, lengths: list[int]) -> Axis:
    labelled = [(dim, labels) for dim, labels in enumerate(factors) if labels is not None]
    if len(factors) == 1 or not labelled:
        return factors[0]
    if len(labelled) == 1:
        dim, labels = labelled[0]
        return np.tile(np.repeat(labels, math.prod(lengths[dim + 1 :])), math.prod(lengths[:dim]))
    whole = step.fresh(math.prod(lengths), preference=-1)
    step.product(whole, factors, lengths)
    return whole


def axis_order(node: Node) -> list[int]:
    """Return the input's axis for each axis of a permutation's output."""
    ndim = node.inputs[0].ndim
    if node.name == "permute":
        return [dim % ndim for dim in node.named["dims"]]
    order = list(range(ndim))
    if ndim > 1:
        first, second = (0, 1) if node.name == "t" else node.args[1:3]
        order[first], order[second] = order[second], order[first]
    return order


@rule(*PERMUTATIONS)
def permute(step: RuleStep) -> Axes:
    return [step.axes()[dim] for dim in axis_order(step.node)]


@rule("expand", "repeat")
def repeat(step: RuleStep) -> Axes:
    added = step.output.ndim - step.input.ndim
    sources = zip([1] * added + [*step.input.shape], [None] * added + step.axes(), strict=True)
    axes: Axes = []
    for length, (source_length, labels) in zip(step.output.shape, sources, strict=True):
        if source_length == 1:
            labels = step.fresh(length, preference=-1)
        elif labels is not None and length != source_length:
            labels = np.tile(labels, length // source_length)
        axes.append(labels)
    return axes


@rule("channel_shuffle")
def channel_shuffle(step: RuleStep) -> Axes:
    axes = step.axes()
    if axes[1] is not None:
        axes[1] = np.repeat(step.join_rows(axes[1].reshape(step["groups"], -1)), step["groups"])
    return axes


@rule("view_as_complex")
def as_complex(step: RuleStep) -> Axes:
    return step.pinned(step.axes(), [-1])[:-1]


@rule("view_as_real")
def as_real(step: RuleStep) -> Axes:
    return [*step.axes(), None]
