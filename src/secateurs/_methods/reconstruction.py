"""Spending the time that `minutes` leaves on fitting whole blocks of a repaired model.

Least squares fits one layer at a time. Here a block's layers are fitted together, by gradient
steps, to the original's activation at its end. Both models' activations are cached.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice, pairwise

import torch
from torch import Tensor, nn

from secateurs._data.augmentation import varied
from secateurs._data.batches import Batch, rebatched
from secateurs._data.isolation import seeded
from secateurs._data.models import named_tensors, own_copy
from secateurs._data.spool import Spool
from secateurs._errors import SecateursError, option_name
from secateurs._fit.blocks.boundaries import END
from secateurs._fit.blocks.descent import descend
from secateurs._fit.blocks.errors import BlockErrors
from secateurs._fit.calibration import Calibration
from secateurs._fit.precision import fast_products
from secateurs._fit.repair.refit import is_for_validation
from secateurs._graph.surgery.apply import plain
from secateurs._graph.surgery.reparametrized import assign, can_assign
from secateurs._graph.trace.replay import Programs
from secateurs._methods.baseline import Baseline
from secateurs._methods.repair import Repaired
from secateurs._report.figures import Figures, merged

_BATCH_SIZE, _LARGE_BATCH_BYTES = 16, 2**22
_MOST_COPIES, _MOST_CACHED_BYTES = 12, 4e9
# In forward passes of the cut model over the examples: the least time that is worth using, and the
# time that four epochs over another copy of them take.
_LEAST_PASSES, _PASSES_FOR_A_COPY = 6, 16
_MOST_EPOCHS = 120  # over the examples, with each copy counted
_SHARE_OF_TIME = 0.9


def reconstructed(
    baseline: Baseline, repaired: Repaired, more: Iterable[Batch] = (), seconds_after: float = 0
) -> Repaired:
    """Return `repaired` itself if there is no time, or if its loss would not fall.

    `more` are examples besides the calibration's, and `seconds_after` are left free for training.
    """
    edit, calibration, clock = repaired.edit, baseline.calibration, baseline.progress.clock
    if not edit.needs_repair or edit.analysis.mixtures or not calibration.validation:
        return repaired
    start, before = clock.elapsed, baseline.loss_of(repaired.model)
    validated = sum(batch.size for batch in calibration.validation)
    a_pass = max(clock.elapsed - start, 1e-9) * calibration.count / validated
    seconds = _SHARE_OF_TIME * (clock.left - clock.reserved - seconds_after)
    if seconds < _LEAST_PASSES * a_pass:
        return repaired

    # As in least squares, the model is fitted without its reductions.
    bare = plain(replace(edit, reductions=()).applied()[0] if edit.reductions else repaired.model)
    bare, model = own_copy(bare), own_copy(repaired.model)
    ours, theirs = named_tensors(bare), named_tensors(plain(model))
    shared = {name for name in ours if name in theirs and ours[name].shape == theirs[name].shape}
    for name in shared:
        ours[name].data.copy_(theirs[name])
    free = {x for x in shared - edit.analysis.protected if can_assign(model, x)}
    copies = min(round(seconds / a_pass / _PASSES_FOR_A_COPY), _MOST_COPIES)
    # The search's result must survive a full disk, or a model that rejects a varied example.
    with suppress(SecateursError), seeded(0), fast_products(edit.analysis, calibration):
        for name in _fit_blocks(bare, free, baseline, repaired, more, copies, seconds):
            assign(model, name, ours[name].data)

    if not (after := baseline.loss_of(model)) < before:
        return repaired
    note = (
        f"The time that {option_name('minutes')} left went into fitting whole blocks to the "
        f"original's activations, which lowered the output error on the validation examples from "
        f"{before**0.5:.1%} to {after**0.5:.1%}."
    )
    return replace(repaired, model=model, figures=merged(repaired.figures, Figures(notes=(note,))))


def _fit_blocks(
    model: nn.Module,
    free: set[str],
    baseline: Baseline,
    repaired: Repaired,
    more: Iterable[Batch],
    copies: int,
    seconds: float,
) -> Iterator[str]:
    """Change the model in place from input to output, and yield the names of what has changed."""
    edit, calibration, progress = repaired.edit, baseline.calibration, baseline.progress
    end, programs = progress.clock.elapsed + seconds, Programs(model, bfloat16=baseline.bfloat16)
    errors = BlockErrors(programs, edit.analysis, edit.kept, edit.ranks, baseline.bfloat16)
    originals = Spool.of(_small(_fitted_examples(calibration), calibration, errors))
    if not originals:
        return
    wanted = max(copies, 1) * len(originals)
    # A new example gains more than a varied copy of a known one.
    new = islice(_small(iter(more), calibration, errors), wanted - len(originals))
    for batch in _while_cached(new, errors):
        originals.append(batch)
    validation = Spool.of(_small(iter(calibration.validation), calibration, errors))
    fitted = _with_copies(originals, round(wanted / len(originals)))
    batches = Spool.of(chain(validation, _while_cached(fitted, errors)))
    numbers = range(len(validation), len(batches)), range(len(validation))
    with closing(errors.on(batches)):
        blocks = [*pairwise(errors.ends)]
        macs = [errors.macs(*block) for block in blocks]
        costs = [each + sum(macs) / len(macs) for each in macs]  # A step also has a fixed cost.
        for n, block in enumerate(progress.over(blocks, "Fitting whole blocks")):
            names = [name for name in errors.parameters(*block) if name in free]
            tensors = [programs.weights[name] for name in names]
            allowed = (end - progress.clock.elapsed) * costs[n] / sum(costs[n:])
            if tensors and allowed > 0 and all(each.dtype == torch.float32 for each in tensors):
                # An operator may have no gradient, or a batch may take a path without this block.
                with suppress(RuntimeError, LookupError):
                    error, steps = errors.of(*block), _MOST_EPOCHS * len(originals)
                    descend(
                        tensors, error, *numbers, steps, allowed, progress.clock, block[1] == END
                    )
                yield from names


def _fitted_examples(calibration: Calibration) -> Iterator[Batch]:
    first = 0
    for batch in calibration.batches:
        is_free: Tensor = ~is_for_validation(first + torch.arange(batch.size))
        first += batch.size
        if is_free.all():
            yield batch
        elif calibration.divisible and is_free.any():
            yield batch.rows(is_free.nonzero()[:, 0])


def _small(
    batches: Iterator[Batch], calibration: Calibration, errors: BlockErrors
) -> Iterator[Batch]:
    """Many small steps gain more than few large ones, and a large example has rows enough."""
    size = min(_BATCH_SIZE, max(4, int(_LARGE_BATCH_BYTES / errors.example_bytes)))
    return rebatched(batches, size) if calibration.divisible else batches


def _with_copies(batches: Spool[Batch], copies: int) -> Iterator[Batch]:
    """Yield the batches without labels, and then copies of those that can be varied."""
    for copy in range(copies):
        for batch in batches:
            call = varied(batch.call) if copy else batch.call
            if call is not batch.call or not copy:
                yield Batch(call, None)


def _while_cached(batches: Iterable[Batch], errors: BlockErrors) -> Iterator[Batch]:
    """Yield batches for as long as the cache has room for their activations."""
    room = _MOST_CACHED_BYTES
    for batch in batches:
        yield batch
        if (room := room - batch.size * errors.example_bytes) <= 0:
            return
