"""Reading an audit's data in batches whose outputs fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from secateurs._audit.own_inputs import Reread, with_rereading
from secateurs._audit.subjects import Subject
from secateurs._data import trees
from secateurs._data.batches import Batch, Reader, Unpack, rebatched
from secateurs._data.calls import Call
from secateurs._data.sampling import Reservoir
from secateurs._data.sources import Source, open_source
from secateurs._errors import SecateursError

_SAMPLE_SIZE = 1024
_OUTPUT_BYTES = 64e6  # of one batch
_FLOATS, _TOKENS = 200_000, 4096  # in the inputs of one batch
_SMALLEST_FLOAT_BATCH, _LARGEST_BATCH = 8, 512


@dataclass(frozen=True)
class AuditData:
    """The batches of an audit, and a sample of them that is drawn as they are read."""

    source: Source
    size: int
    batches: Iterator[Batch]  # can be read once
    reservoir: Reservoir

    @property
    def count(self) -> int | None:
        return self.source.count if self.source.divisible else None

    def example(self, size: int) -> Call:
        call = self.source.example.call
        return call.resized(size) if self.source.divisible else call

    def sample(self) -> list[Batch]:
        """Return a seeded sample of the examples, after reading any batches that are left."""
        for _ in self.batches:
            pass
        pieces = self.reservoir.between(0, np.nextafter(self.reservoir.smallest[-1], 2))
        return list(self.source.regrouped(pieces, self.size))


def open_audit_data(
    data: Any,
    subjects: Sequence[Subject],
    unpack: Unpack | None,
    name: str,
    keep: bool,
    seed: int,
    reread: Reread | None = None,
) -> AuditData:
    """Open the argument called `name`. With `keep`, a sample is kept for the checks."""
    # Prefer a module, whose signature names the inputs, and then the widest floating type.
    reading = min(subjects, key=lambda s: (s.is_file, -(s.placement[1] or torch.float32).itemsize))
    reading = subjects[0] if reread else reading
    read = Reader(reading.module, reading.forward, unpack)
    try:
        source = open_source(data, read, name)
    except SecateursError as error:
        message = str(error).replace("The model", f"The {reading.side}", 1)
        raise SecateursError(message) from error.__cause__
    if reread:  # The first example alone, so that neither model is timed with more padding.
        first = Batch(reread(0)[0].call, None, torch.zeros(1, dtype=torch.long))
        source = replace(source, example=with_rereading(first, reread))
    one = source.example.call.resized(1) if source.divisible else source.example.call
    output_bytes = max(sum(each.nbytes for each in subject(one)) for subject in subjects)
    most = max(1, int(_OUTPUT_BYTES // max(output_bytes, 1)))
    size = min(most, _usual_size(one))
    batches: Iterable[Batch] = source.stream
    if source.divisible and source.count is not None:
        batches = rebatched(batches, size)
    elif source.divisible:
        batches = (part for batch in batches for part in _at_most(batch, size))
    reservoir, random = Reservoir(_SAMPLE_SIZE), np.random.default_rng(seed)

    def sampling() -> Iterator[Batch]:
        for batch in (with_rereading(each, reread) for each in batches):
            if keep:
                keys = random.random(batch.size if source.divisible else 1)
                reservoir.offer(batch, np.broadcast_to(keys, batch.size))
            yield batch

    return AuditData(source, size, sampling(), reservoir)


def _usual_size(one: Call) -> int:
    largest = max(trees.tensors(one), key=torch.numel, default=torch.zeros(1))
    entries = max(largest.numel(), 1)
    size = (
        max(_FLOATS // entries, _SMALLEST_FLOAT_BATCH)
        if largest.is_floating_point()
        else _TOKENS // entries
    )
    return min(max(size, 1), _LARGEST_BATCH)


def _at_most(batch: Batch, size: int) -> Iterable[Batch]:
    return [batch] if batch.size <= size else map(batch.rows, torch.arange(batch.size).split(size))
