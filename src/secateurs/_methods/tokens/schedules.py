"""Schedules that say how many tokens are left after each block."""

import numpy as np

_BEFORE_MERGING = 0.36  # the share of a block's work that comes before its tokens are merged
_LEAST_SHARE = 0.04  # of the tokens


def schedule(tokens: int, leading: int, blocks: int, share: float, delay: float) -> tuple[int, ...]:
    """Return the count before each block that leaves this share of the work, if any does.

    A higher `delay` moves the merges towards the later blocks. Only every other block merges, which
    loses no more than merging in all, and pays half as often for comparing the tokens.
    """
    others, depths = tokens - leading, (np.arange(blocks) / max(blocks - 1, 1)) ** delay
    depths[1:-1:2] = depths[2::2] = (depths[1:-1:2] + depths[2::2]) / 2

    def counts(rate: float) -> tuple[int, ...]:
        # The decline flattens as tokens get scarce, where a straight one would reach none.
        left = _LEAST_SHARE + (1 - _LEAST_SHARE) * np.exp(-rate * depths * (1 + rate * depths) / 2)
        return tuple(leading + int(each) for each in np.ceil(others * left - 1e-9))

    low, high = 0.0, 64.0
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if work_share(counts(middle)) > share else (low, middle)
    return counts(high)


def work_share(counts: tuple[int, ...]) -> float:
    before, after = np.array(counts), np.array([*counts[1:], counts[-1]])
    return float((_BEFORE_MERGING * before + (1 - _BEFORE_MERGING) * after).mean() / counts[0])
