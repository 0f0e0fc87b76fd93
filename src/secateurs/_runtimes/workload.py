"""The calls that are timed, and those that show which sizes an artifact must take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from torch import Tensor

from secateurs._data import trees
from secateurs._data.batches import Batch, count_values
from secateurs._data.calls import Call
from secateurs._data.padding import attention_mask
from secateurs._data.parts import in_parts
from secateurs._data.spool import Spool

_CALLS = 8  # One from each eighth of the sizes gives their mean to within a few percent.


@dataclass(frozen=True)
class Workload:
    calls: Sequence[Call]  # The first is the typical one.
    others: Sequence[Call] = ()  # with each axis at its shortest and its longest in the data
    divisible: bool = False  # whether a call can be divided into calls of fewer examples

    def describe(self) -> str:
        if len(self.calls) == 1:
            return self.calls[0].describe()
        first, last = (pick(self.calls, key=count_values).describe() for pick in (min, max))
        return f"of {len(self.calls)} calls, from {first} to {last}"


def sample_workload(
    batches: Spool[Batch], held_out: Iterable[Batch], batch_size: int | None, has_texts: bool
) -> Workload:
    """Divide the batches into calls of this size, and take those at evenly spaced quantiles.

    Data that is padded to one length is timed at that length, unless it came as texts. Other
    padding only served the batches, so each call keeps just what its longest example needs.
    """
    is_ragged = has_texts or len({each.call.outline(1) for each in batches}) > 1

    def calls_of(batch: Call) -> list[Call]:
        order = np.random.default_rng(0).permutation(batch.size)
        calls = in_parts(batch, batch_size, order) if batch_size else [batch]
        return [*map(_unpadded, calls)] if is_ragged else calls

    sizes = sorted(
        (count_values(call), number, place)
        for number, batch in enumerate(batches)
        for place, call in enumerate(calls_of(batch.call))
    )
    picks = [sizes[int((n + 0.5) * len(sizes) / _CALLS)] for n in range(_CALLS)]
    mean = np.mean([values for values, *_ in picks])
    picks.sort(key=lambda pick: abs(pick[0] - mean))
    calls = [calls_of(batches[number].call)[place] for _, number, place in picks]
    is_uniform = len({each.outline() for each in calls}) == 1
    data: Iterable[Call] = (each.call for each in chain(batches, held_out))
    if calls[0].is_list:  # A file has one input for each item, so it runs a list in parts.
        data = chain.from_iterable(map(calls_of, data))
    return Workload(calls[:1] if is_uniform else calls, _extremes(data), bool(batch_size))


def _extremes(calls: Iterable[Call]) -> list[Call]:
    """For each form of the arguments, pick the calls in which an axis is shortest or longest."""
    best: dict[tuple[object, ...], tuple[int, Call]] = {}
    for call in calls:
        shapes = [each.shape for each in trees.tensors(call)]
        for axis, length in enumerate(chain(*shapes)):
            for sign in (1, -1):
                key = *map(len, shapes), axis, sign
                if key not in best or sign * length > best[key][0]:
                    best[key] = sign * length, call
    return [*{id(call): call for _, call in best.values()}.values()]


def _unpadded(call: Call) -> Call:
    """Drop the columns that the attention mask hides in every example."""
    mask = attention_mask(call)
    if mask is None or mask.ndim != 2 or not (read := (mask != 0).any(0).nonzero()).numel():
        return call

    def trimmed(tensor: Tensor) -> Tensor:
        return tensor[:, read.min() : read.max() + 1] if tensor.shape[:2] == mask.shape else tensor

    return trees.mapped(trimmed, call)
