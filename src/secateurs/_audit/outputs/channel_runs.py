"""Finding the runs of channels in one output that hold different kinds of quantity.

A detector returns boxes in pixels and scores below 1 in one tensor. An error in the scores
vanishes beside the boxes unless each run is measured on its own scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

MOST_CHANNELS = 4096  # a wider axis is a vocabulary or a list of positions
_LEAST_VALUES = 8  # in a channel, to tell its scale
_FAR_APART = 10  # the ratio of root mean squares that separates two runs
_NEGLIGIBLE = 1e-7  # of the largest channel's root mean square
_MOST_SCORE_BOUNDARIES = 3  # more changes between scores and other channels are coincidence
_MASKED = 1e30  # a magnitude that stands for infinity


@dataclass(frozen=True)
class ChannelRuns:
    """How one output is divided into runs."""

    axis: int | None  # None where the output is taken as a single channel
    run_of: Tensor  # for each channel, the number of its run
    mixes_scores: bool = False  # scores between 0 and 1 stand beside far larger quantities

    @property
    def count(self) -> int:
        return int(self.run_of.max()) + 1

    def fits(self, output: Tensor) -> bool:
        if self.axis is None:
            return True
        return output.ndim > self.axis and output.shape[self.axis] == len(self.run_of)

    def by_channel(self, output: Tensor) -> Tensor:
        """The output as (rows, positions, channels)."""
        moved = output if self.axis is None else output.movedim(self.axis, -1)
        return moved.reshape(len(output), -1, len(self.run_of))

    def describe(self, run: int) -> str:
        """The run's channels in words, such as "channels 4 to 9"."""
        channels = (self.run_of == run).nonzero().flatten().tolist()
        first, last = channels[0], channels[-1]
        if len(channels) != last - first + 1:
            return f"{len(channels)} channels between {first} and {last}"
        return f"channel {first}" if first == last else f"channels {first} to {last}"


UNDIVIDED = ChannelRuns(None, torch.zeros(1, dtype=torch.long))


def is_number(values: Tensor) -> Tensor:
    """Which entries are neither NaN nor a mask's infinite or near-infinite value."""
    return values.abs() < _MASKED


def find_runs(samples: Sequence[Tensor]) -> ChannelRuns:
    """Divide an output into runs, given its values for the first few batches."""
    samples = [each for each in samples if each.numel()]
    if not samples or not samples[0].is_floating_point():
        return UNDIVIDED
    found = [_runs_along(samples, axis) for axis in _channel_axes(samples)]
    # The channels are the axis whose runs differ most in scale, or else the shorter one.
    best = max(found, key=lambda each: (each[1], -len(each[0].run_of)), default=None)
    return best[0] if best else UNDIVIDED


def _channel_axes(samples: Sequence[Tensor]) -> list[int]:
    shape = samples[0].shape
    if len(shape) < 2 or any(each.ndim != len(shape) for each in samples):
        return []
    is_square_image = len(shape) > 3 and shape[-1] == shape[-2]
    return [
        axis
        for axis in sorted({1} if is_square_image else {1, len(shape) - 1})
        if shape[axis] <= MOST_CHANNELS and all(t.shape[axis] == shape[axis] for t in samples)
    ]


def _runs_along(samples: Sequence[Tensor], axis: int) -> tuple[ChannelRuns, float]:
    """The runs along one axis, and the ratio of the largest run's scale to the smallest's."""
    width = samples[0].shape[axis]
    values = torch.cat([each.movedim(axis, -1).reshape(-1, width) for each in samples]).double()
    values = values.where(is_number(values), 0)
    scales = values.square().mean(0).sqrt()
    is_live = scales > _NEGLIGIBLE * scales.max()
    if len(values) < _LEAST_VALUES or not is_live.any():
        return ChannelRuns(axis, torch.zeros(width, dtype=torch.long)), 1

    # A channel that is always zero has no scale, and joins the smallest that has one.
    smallest = int(scales.where(is_live, torch.inf).argmin())
    is_score = ((values >= 0) & (values <= 1)).all(0)
    scales, is_score = (each.where(is_live, each[smallest]) for each in (scales, is_score))
    ordered = scales.sort().values
    band = torch.bucketize(scales, ordered[:-1][ordered[1:] > _FAR_APART * ordered[:-1]])
    has_score_runs = int((is_score[1:] != is_score[:-1]).sum()) <= _MOST_SCORE_BOUNDARIES
    run_of = (2 * band + (is_score & has_score_runs)).unique(return_inverse=True)[1]

    levels = torch.bincount(run_of, scales) / torch.bincount(run_of)
    is_large = (band == band.max()) & (scales > 1)
    mixes_scores = bool(is_large.any() and (is_score & (band < band.max())).any())
    return ChannelRuns(axis, run_of, mixes_scores), float(levels.max() / levels.min())
