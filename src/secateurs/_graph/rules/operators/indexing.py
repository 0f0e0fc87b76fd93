"""Operators that pick or write entries by index. The axes that they index stay whole."""

import torch

from secateurs._graph.rules.operators.step import Axes, RuleStep, rule


@rule("index", "_unsafe_index")
def advanced_index(step: RuleStep) -> Axes:
    """Return the axes of `x[indices]`. Those that come from the indices are fixed."""
    indexed: list[int] = []
    shapes, dim = [], 0
    for index in step["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        span = index.ndim if is_mask else 1
        if index is not None:
            step.pin(step.axes(index))
            indexed += range(dim, dim + span)
            shapes.append((1,) if is_mask else index.shape)
        dim += span
    axes = step.pinned(step.axes(), indexed)
    others = [dim for dim in range(step.input.ndim) if dim not in indexed]
    adjacent = bool(indexed) and indexed[-1] - indexed[0] == len(indexed) - 1
    before, after = (others[: indexed[0]], others[indexed[0] :]) if adjacent else ([], others)
    order = [*before, *[None] * max(map(len, shapes)), *after]
    return [None if dim is None else axes[dim] for dim in order]


@rule("index_put", "_index_put_impl")
def index_put(step: RuleStep) -> Axes:
    axes = advanced_index(step)
    written = zip(step["values"].shape[::-1], step.axes(step["values"])[::-1], strict=True)
    for (length, labels), target in zip(written, axes[::-1], strict=False):
        if length > 1:
            step.join(labels, target)
    return step.axes()


@rule("index_select", "index_add", "index_copy", "index_fill")
def index_one_axis(step: RuleStep) -> Axes:
    step.pin(step.axes(step["index"]))
    tensors = [step.input, *filter(None, [step.node.named.get("source")])]
    columns = zip(*(step.pinned(step.axes(each), [step["dim"]]) for each in tensors), strict=True)
    return [step.join(*column) for column in columns]


@rule("gather", "scatter", "scatter_add", "scatter_reduce")
def gather(step: RuleStep) -> Axes:
    tensors = step.node.inputs
    uneven = [dim for dim in range(step.input.ndim) if len({t.shape[dim] for t in tensors}) > 1]
    fixed = [step["dim"], *uneven]
    columns = zip(*(step.pinned(step.axes(each), fixed) for each in tensors), strict=True)
    return [step.join(*column) for column in columns]


@rule("_pack_padded_sequence")
def pack(step: RuleStep) -> tuple[Axes, ...]:
    return step.pinned(step.axes(), [0, 1])[1:], [None]


@rule("_pad_packed_sequence")
def unpack(step: RuleStep) -> tuple[Axes, ...]:
    return [None, *step.pinned(step.axes(), [0])], [None]
