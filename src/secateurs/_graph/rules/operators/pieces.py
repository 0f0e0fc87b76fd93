"""Operators that concatenate, split, slice or pad tensors."""

from collections import defaultdict

import numpy as np

from secateurs._graph.rules.labels import Labels
from secateurs._graph.rules.operators.step import Axes, RuleStep, rule


@rule("cat")
def concatenate(step: RuleStep) -> Axes:
    # An empty vector is accepted beside tensors of any shape.
    pieces = [value for value in step.node.inputs if value.ndim == step.output.ndim]
    dim = step["dim"] % step.output.ndim
    columns = list(zip(*map(step.axes, pieces), strict=True))
    axes = [None if each == dim else step.join(*column) for each, column in enumerate(columns)]
    if any(labels is not None for labels in columns[dim]):
        parts = zip(columns[dim], pieces, strict=True)
        axes[dim] = np.concatenate([step.labelled(axis, piece.shape[dim]) for axis, piece in parts])
    return axes


@rule("stack")
def stack(step: RuleStep) -> Axes:
    axes = step.broadcast(step.input.shape, step.shaped(*step.node.inputs))
    axes.insert(step["dim"] % step.output.ndim, None)
    return axes


@rule("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
@rule("chunk", "unsafe_chunk")
def split(step: RuleStep) -> Axes | tuple[Axes, ...]:
    axes, dim = step.axes(), step["dim"] % step.input.ndim
    if (labels := axes[dim]) is None:
        return axes
    bounds = np.cumsum([value.shape[dim] for value in step.node.outputs])
    pieces = np.split(labels, bounds[:-1])
    # Pieces of equal size nearly always take that size from one number.
    by_size: dict[int, list[Labels]] = defaultdict(list)
    for piece in pieces:
        by_size[len(piece)].append(piece)
    for equals in by_size.values():
        step.join(*equals)
    step.facts.sizes += pieces
    step.may_keep_proportions(labels, map(int, bounds))
    return tuple([*axes[:dim], piece, *axes[dim + 1 :]] for piece in pieces)


@rule("slice")
def take_slice(step: RuleStep) -> Axes:
    axes, dim = step.axes(), step["dim"]
    if (labels := axes[dim]) is None:
        return axes
    start, stop, stride = slice(step["start"], step["end"], step["step"]).indices(len(labels))
    if stride > 1:
        if len(labels) % stride:
            return step.pinned(axes, [dim])
        step.join_rows(labels.reshape(-1, stride).T)
    axes[dim] = labels[start:stop:stride]
    if start < stride and stop == len(labels) and stride > 1:
        # As in `x[1::2]`, the start picks a place in each run, and counts no channels.
        step.facts.sizes.append(labels)
        return axes
    counted = labels[start:stop], labels[:start], labels[:stop], labels[start:], labels[stop:]
    step.facts.sizes += [each for each in counted if len(each)]
    step.may_keep_proportions(labels, (start, stop))
    return axes


@rule("select")
def select(step: RuleStep) -> Axes:
    axes, index = step.axes(), step["index"]
    if (labels := axes.pop(step["dim"])) is not None:
        step.pin([labels[index:] if index < 0 else labels[: index + 1]])
    return axes


@rule("unbind")
def unbind(step: RuleStep) -> Axes:
    axes = step.axes()
    step.pin([axes.pop(step["dim"])])
    return axes


@rule("pad", "constant_pad_nd")
def pad(step: RuleStep) -> Axes:
    axes, amounts = step.axes(), step["pad"]
    constant = step.node.named.get("mode", "constant") == "constant"
    for number, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = -1 - number
        if (labels := axes[dim]) is None or before == after == 0:
            continue
        if not constant or min(before, after) < 0:
            axes = step.pinned(axes, [dim])
            continue
        first, last = step.links.fresh(before), step.links.fresh(after)
        if before == after:
            step.join(first, last)
        step.facts.sizes += [side for side in (first, last) if len(side)]
        axes[dim] = np.concatenate([first, labels, last])
    return axes
