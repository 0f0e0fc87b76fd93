"""The calls that are timed: a small sample of the user's own, of all their sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._data.spool import Spool

_CALLS = 8  # One from each eighth of the sizes gives their mean to within a few percent.


@dataclass(frozen=True)
class Workload:
    calls: Sequence[Call]  # The first is the typical one.
    others: Sequence[Call] = ()  # of other shapes, which an artifact should accept too

    def accepted(self, takes: Callable[[Call], bool]) -> "Workload":
        return replace(self, calls=[self.calls[0], *filter(takes, self.calls[1:])])

    def describe(self) -> str:
        if len(self.calls) == 1:
            return self.calls[0].describe()
        first, last = (pick(self.calls, key=_values).describe() for pick in (min, max))
        return f"of {len(self.calls)} calls, from {first} to {last}"


def sample_workload(batches: Spool[Batch], batch_size: int | None, has_texts: bool) -> Workload:
    """Divide the batches into calls of this size, and take those at evenly spaced quantiles.

    Data that is padded to one length is timed at that length, unless it came as texts. Other
    padding only served the batches, so each call keeps just what its longest example needs.
    """
    is_ragged = has_texts or len({each.call.outline(1) for each in batches}) > 1

    def calls_of(batch: Call) -> list[Call]:
        size, rows = batch_size or batch.size, np.random.default_rng(0).permutation(batch.size)
        parts = np.resize(rows, (-(-batch.size // size), size)).tolist()
        calls = [batch.rows(each) for each in parts] if batch_size else [batch]
        return [*map(_unpadded, calls)] if is_ragged else calls

    sizes = sorted(
        (_values(call), number, place)
        for number, batch in enumerate(batches)
        for place, call in enumerate(calls_of(batch.call))
    )
    picks = [sizes[int((n + 0.5) * len(sizes) / _CALLS)] for n in range(_CALLS)]
    mean = np.mean([values for values, *_ in picks])
    picks.sort(key=lambda pick: abs(pick[0] - mean))
    calls = [calls_of(batches[number].call)[place] for _, number, place in picks]
    is_uniform = len({each.outline() for each in calls}) == 1
    return Workload(
        calls[:1] if is_uniform else calls, [batches[sizes[n][1]].call for n in (0, -1)]
    )


def _values(call: Call) -> int:
    return sum(tensor.numel() for tensor in trees.tensors(call))


def _unpadded(call: Call) -> Call:
    """Drop the columns that the attention mask hides in every example."""
    masks = (x for path, x in trees.located(call) if path[-1] == "attention_mask" and x.ndim == 2)
    if (mask := next(masks, None)) is None or not (read := (mask != 0).any(0).nonzero()).numel():
        return call

    def trimmed(tensor: Tensor) -> Tensor:
        return tensor[:, read.min() : read.max() + 1] if tensor.shape[:2] == mask.shape else tensor

    return trees.mapped(trimmed, call)
