"""The widths that are worth choosing between."""

import math

import numpy as np

from secateurs._structure.groups import Group

# CPU kernels work on blocks of 16 channels, and are slow on counts that 4 does not divide.
_BLOCK = 16
_LEAST_BLOCK = 4
_MOST_CHOICES = 64


def width_choices(group: Group, for_speed: bool) -> np.ndarray:
    """Ascending, up to the whole width."""
    per_unit = max(1, group.channels // group.width)
    step = least = 1
    if for_speed:
        step, least = (block // math.gcd(block, per_unit) for block in (_BLOCK, _LEAST_BLOCK))
    stride = step * math.ceil(group.width / step / _MOST_CHOICES)
    narrow = least * 2 ** np.arange(int(math.log2(stride / least)) + 1)
    choices = np.union1d(narrow, np.arange(stride, group.width, stride))
    return np.append(choices[choices < group.width], group.width)
