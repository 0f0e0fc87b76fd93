"""The widths that are worth choosing between."""

import math

import numpy as np

from secateurs._graph.rules.groups import Group

# Kernels are slow on counts of channels that 4 does not divide.
LEAST_STEP = 4
_MOST_CHOICES = 64


def in_units(group: Group, channels: int) -> int:
    """Return the fewest units whose channels are a multiple of so many."""
    return channels // math.gcd(channels, max(1, group.channels // group.width))


def width_choices(group: Group, channel_step: int | None) -> np.ndarray:
    """List widths up to the whole one. Pass the target's step if time is to be saved."""
    step = least = 1
    if channel_step:
        step, least = in_units(group, channel_step), in_units(group, LEAST_STEP)
    stride = step * math.ceil(group.width / step / _MOST_CHOICES)
    narrow = least * 2 ** np.arange(int(math.log2(stride / least)) + 1)
    choices = np.union1d(narrow, np.arange(stride, group.width, stride))
    return np.append(choices[(group.min_width <= choices) & (choices < group.width)], group.width)
