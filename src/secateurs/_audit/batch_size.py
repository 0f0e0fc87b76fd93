"""Judging dynamic int8 at the target's batch size, since its outputs depend on the whole batch."""

from collections.abc import Iterator, Sequence
from itertools import chain

from secateurs._audit.subjects import Subject
from secateurs._data.batches import Batch
from secateurs._fit.output_loss import output_loss
from secateurs._runtimes.protocol import FileModule

_WORSE_IN_BATCHES = 1.5  # the ratio of output errors that is worth a note


def batch_size_notes(size: int, as_timed: float, in_batches: float) -> list[str]:
    """Return a note if the loss is much higher in larger batches than at this size."""
    if not in_batches**0.5 > _WORSE_IN_BATCHES * as_timed**0.5:
        return []
    return [
        f"These figures hold for a batch size of {size}. Dynamic int8 takes one range for a whole "
        f"batch, and in larger batches the outputs moved by {in_batches**0.5:.1%}, not "
        f"{as_timed**0.5:.1%}. Give the target the batch size that you will use."
    ]


def fix_batch_size(
    subjects: Sequence[Subject], batches: Iterator[Batch], size: int
) -> tuple[Iterator[Batch], list[str]]:
    """Make files with dynamic ranges run `size` examples at a time, and return any note."""
    modules = [each.module for each in subjects]
    files = [each for each in modules if isinstance(each, FileModule) and each.depends_on_batch]
    if not files or (first := next(batches, None)) is None:
        return batches, []

    expected = subjects[0](first.call)

    def error() -> float:
        return output_loss(expected, subjects[1](first.call), first.call) / first.size

    in_batches = error()
    for file in files:
        file.batch_size = size
    notes = batch_size_notes(size, error(), in_batches) if first.size > size else []
    return chain([first], batches), notes
