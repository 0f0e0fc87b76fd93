"""Operators that mix channels through weights or attention."""

from collections import defaultdict

from secateurs._graph.rules.labels import Axis
from secateurs._graph.rules.operators.step import Axes, RuleStep, rule
from secateurs._graph.trace.contractions import (
    CONTRACTIONS,
    CONVOLUTIONS,
    as_contraction,
    as_convolution,
)


@rule(*CONTRACTIONS)
def contraction(step: RuleStep) -> Axes:
    form = as_contraction(step.node)
    lengths: dict[str, int] = defaultdict(lambda: 1)
    aligned: dict[str, Axes] = defaultdict(list)
    for value, letters in form.operands:
        for dim, (letter, labels) in enumerate(zip(letters, step.axes(value), strict=True)):
            if value.shape[dim] != 1:
                lengths[letter] = value.shape[dim]
                aligned[letter].append(labels)
            if letter not in form.output:
                step.facts.sums.append((value, dim))
    joined = {letter: step.join(*axes) for letter, axes in aligned.items()}
    for letter, labels in joined.items():
        if labels is not None and letter in form.output and len(aligned[letter]) > 1:
            step.links.prefer(labels)  # a batch axis of a product usually counts heads
    step.count_macs((lengths[letter], labels) for letter, labels in joined.items())
    axes = [joined.get(letter) for letter in form.output]
    return step.broadcast(step.output.shape, [(step.output.shape, axes), *step.shaped(form.bias)])


@rule(*CONVOLUTIONS)
def convolution(step: RuleStep) -> Axes:
    form, weight = as_convolution(step.node), step["weight"]
    channel, groups = form.channel_axis, form.groups
    axes = step.pinned(step.axes(), range(channel + 1, 0))
    # The weight's first axis runs over all groups, and its second over one.
    across, within, *_ = step.pinned(step.axes(weight), range(2, weight.ndim))
    if groups == 1:
        other = within
    elif weight.shape[1] == 1:
        other = None if across is None else step.join_rows(across.reshape(groups, -1).T)
    else:
        group, per_group = step.fresh(groups), weight.shape[0] // groups
        other = step.fresh(groups * weight.shape[1])
        step.product(other, [group, within], (groups, weight.shape[1]))
        step.product(across, [group, step.fresh(per_group)], (groups, per_group))
    if groups > 1 and weight.shape[1] == 1 and other is not None:
        step.facts.sizes.append(other)
    taken, given = (across, other) if form.transposed else (other, across)
    step.join(axes[channel], taken)
    step.facts.sums.append((step.input, channel))

    swept = step.input if form.transposed else step.output
    positions = [(length, None) for length in (*swept.shape[channel + 1 :], *form.kernel)]
    batch = zip(swept.shape[:channel], axes[:channel], strict=True)
    step.count_macs([*batch, *positions, *zip(weight.shape, (across, within), strict=False)])
    axes[channel] = step.join(given, *(step.axes(step["bias"]) if step["bias"] else ()))
    return axes


@rule("embedding")
def embedding(step: RuleStep) -> Axes:
    _, width = step.pinned(step.axes(step["weight"]), [0], reason="`{op}` looks rows up by number")
    return [*step.axes(step["indices"]), width]


@rule("embedding_bag")
def embedding_bag(step: RuleStep) -> tuple[Axes, ...]:
    _, width = step.pinned(step.axes(step["weight"]), [0], reason="`{op}` looks rows up by number")
    for value in step.node.inputs[1:]:
        step.pin(step.axes(value))
    others: list[Axes] = [[None] * value.ndim for value in step.node.outputs[1:]]
    return [None, width], *others


@rule("scaled_dot_product_attention")
def attention(step: RuleStep) -> Axes:
    query, key, value, mask = (step[name] for name in ("query", "key", "value", "attn_mask"))
    head_size = "`{op}` would scale its softmax differently with another head size"
    for each in (query, key):
        step.pin(step.axes(each)[-1:], head_size)
    for each in (query, key, value):
        step.pin(step.axes(each)[-2:-1])
    if mask is not None:
        step.pin(step.axes(mask)[-2:])

    operands = step.shaped(query, key, value, mask)
    leading = step.output.shape[:-2]
    axes = step.broadcast(leading, [(shape[:-2], each[:-2]) for shape, each in operands])
    if step["enable_gqa"] and 1 < key.shape[-3] < query.shape[-3]:
        _share_heads(step, axes[-1])
    for labels in axes:
        if labels is not None:
            step.links.prefer(labels)

    pairs = [*zip(leading, axes, strict=True), (query.shape[-2] * key.shape[-2], None)]
    step.count_macs([*pairs, (query.shape[-1], None)])
    step.count_macs([*pairs, (value.shape[-1], step.axes(value)[-1])])
    return [*axes, None, step.axes(value)[-1]]


def _share_heads(step: RuleStep, query_heads: Axis) -> None:
    shared = step.join(step.axes(step["key"])[-3], step.axes(step["value"])[-3])
    count = step["key"].shape[-3]
    each = step["query"].shape[-3] // count
    step.product(query_heads, [shared, step.fresh(each, preference=-1)], (count, each))
