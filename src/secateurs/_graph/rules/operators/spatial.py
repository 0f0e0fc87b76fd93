"""Operators that work on positions and treat each channel separately."""

import math

import numpy as np

from secateurs._graph.rules.operators.step import Axes, RuleStep, rule

_OVER_POSITIONS = [
    f"{kind}{rank}d{suffix}"
    for rank in (1, 2, 3)
    for kind, suffix in (
        ("max_pool", ""),
        ("max_pool", "_with_indices"),
        ("avg_pool", ""),
        ("adaptive_max_pool", ""),
        ("adaptive_avg_pool", ""),
        ("fractional_max_pool", ""),
        ("upsample_nearest", ""),
        ("_upsample_nearest_exact", ""),
        ("reflection_pad", ""),
        ("replication_pad", ""),
    )
]
_INTERPOLATIONS = ["upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d"]
_INTERPOLATIONS += ["upsample_trilinear3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]


@rule(*_OVER_POSITIONS, *_INTERPOLATIONS)
def over_positions(step: RuleStep) -> Axes:
    rank = int(next(character for character in step.node.name if character.isdigit()))
    return step.pinned(step.axes(), range(-rank, 0))


@rule("max_unpool2d", "max_unpool3d")
def unpool(step: RuleStep) -> Axes:
    step.broadcast(step.input.shape, step.shaped(*step.node.inputs))
    return over_positions(step)


@rule("tril", "triu")
def triangle(step: RuleStep) -> Axes:
    return step.pinned(step.axes(), [-2, -1])


@rule("unfold")
def windows(step: RuleStep) -> Axes:
    return [*step.pinned(step.axes(), [step["dimension"]]), None]


@rule("grid_sampler", "torchvision::roi_align", "torchvision::roi_pool")
def sample_positions(step: RuleStep) -> Axes:
    axes = step.axes()
    batch = None
    if step.node.name == "grid_sampler":
        batch = step.join(axes[0], step.pinned(step.axes(step["grid"]), range(1, len(axes)))[0])
    else:
        step.pin([axes[0], *step.axes(step["rois"])])
    return [batch, *step.pinned(axes, range(2, len(axes)))[1:]]


@rule("pixel_shuffle", "pixel_unshuffle", "im2col", "col2im")
def between_channels_and_positions(step: RuleStep) -> Axes:
    """Map each channel to a run of channels, or each run to one channel."""
    positions = 1 if step.node.name == "col2im" else 2
    channel = step.input.ndim - positions - 1
    axes = step.pinned(step.axes(), range(-positions, 0))[: channel + 1]
    before, after = step.input.shape[channel], step.output.shape[channel]
    if (labels := axes[channel]) is not None:
        count = math.gcd(before, after)
        axes[channel] = np.repeat(step.join_rows(labels.reshape(count, -1).T), after // count)
    return axes + [None] * (step.output.ndim - len(axes))
