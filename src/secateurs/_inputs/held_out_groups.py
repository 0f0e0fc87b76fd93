"""Dividing the data of `shrink` so that a query's candidates, or a pair's texts, stay together."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

import numpy as np

from secateurs._audit.task_metrics.choice import TaskScoring
from secateurs._data.batches import Batch
from secateurs._data.sampling import MOST_EXAMPLES_READ, held_out_count
from secateurs._data.sources import Source
from secateurs._data.spool import Spool
from secateurs._errors import SecateursError, option


def hold_out_groups(
    source: Source, scoring: TaskScoring, most: int, seed: int
) -> tuple[Source, Source]:
    """Return the examples to calibrate with and those to hold out, which keep their numbers."""
    spool, count = Spool[Batch](), source.count
    if count is None:
        limit = np.inf if scoring.context.queries is not None else MOST_EXAMPLES_READ
        spool = Spool.of(takewhile(lambda batch: _index(batch)[0] < limit, source.stream))
        count = sum(batch.size for batch in spool)
    scoring.require_queries_for(count)
    groups = scoring.groups(np.arange(count))
    if (sizes := np.bincount(groups)).size < 2:
        raise SecateursError(
            f"The data has only one query or pair, so none can be held out. Pass more, or "
            f"{option('eval_data')}."
        )
    order = np.random.default_rng(seed).permutation(len(sizes))
    wanted = held_out_count(count, most)
    taken = min(np.searchsorted(sizes[order].cumsum(), wanted) + 1, len(sizes) - 1)
    is_held = np.isin(groups, order[:taken])

    def part(chosen: np.ndarray) -> Source:
        if source.fetch is not None:
            stream = source.fetch(np.flatnonzero(chosen))
        else:
            stream = _selected(spool, lambda index: chosen[index], source.divisible)
        return Source(source.example, source.divisible, stream)

    return part(~is_held), part(is_held)


def halve_by_group(
    batches: Iterable[Batch], scoring: TaskScoring, divisible: bool
) -> tuple[Spool[Batch], Spool[Batch]]:
    """Give every other query or pair to the first half, and the rest to the second."""
    spool = Spool.of(batches)
    index = np.concatenate([_index(batch) for batch in spool])
    if not scoring.on_a_part:
        scoring.require_queries_for(int(index.max()) + 1)
    first = np.unique(scoring.groups(index))[::2]

    def half(inverted: bool) -> Spool[Batch]:
        def is_wanted(rows: np.ndarray) -> np.ndarray:
            return np.isin(scoring.groups(rows), first, invert=inverted)

        return Spool.of(_selected(spool, is_wanted, divisible))

    return half(False), half(True)


def _selected(
    batches: Iterable[Batch], is_wanted: Callable[[np.ndarray], np.ndarray], divisible: bool
) -> Iterator[Batch]:
    """Yield the wanted rows. A batch that cannot be divided follows its first example."""
    for batch in batches:
        wanted = is_wanted(_index(batch))
        if wanted.all() or (wanted[0] and not divisible):
            yield batch
        elif wanted.any() and divisible:
            yield batch.rows(np.flatnonzero(wanted))


def _index(batch: Batch) -> np.ndarray:
    assert batch.index is not None
    return batch.index.numpy()
