"""Applying an edit and repairing it by least squares, unless that makes it worse."""

from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from torch import nn

from secateurs._data.batches import Batch, count_values, rebatched
from secateurs._data.fingerprint import fingerprint
from secateurs._data.isolation import freeing_copies
from secateurs._data.models import named_tensors, throwaway
from secateurs._data.spool import Spool
from secateurs._fit.calibration import Calibration
from secateurs._fit.output_loss import output_loss
from secateurs._fit.precision import fast_products, passes_in_bfloat16, quick_exact_products
from secateurs._fit.repair.refit import is_for_validation, refit
from secateurs._fit.statistics import Statistics
from secateurs._graph.surgery.plan import Plan
from secateurs._methods.edit import Edit
from secateurs._progress import Progress
from secateurs._report.figures import Figures
from secateurs._store.stages import cached_repair
from secateurs._store.workdir import Workdir

MOST_VALIDATION_EXAMPLES, _CHECKED_BATCHES = 128, 32
_ENOUGH_FOR_HALF = 32  # examples, to be sure of a repair that halves the loss
# A fit that gives every example the same output passes the check, if so few happen to be alike.
_TOO_FEW_EXAMPLES = 3


@dataclass(frozen=True)
class Repaired:
    edit: Edit
    model: nn.Module
    plan: Plan
    figures: Figures = field(default_factory=Figures)  # what the report says about its making


def calibration_of(
    batches: Spool[Batch],
    divisible: bool,
    batch_size: int,
    most_validated: int = MOST_VALIDATION_EXAMPLES,
) -> Calibration:
    """Set apart, for validation, an even sample of the examples that `refit` never fits."""
    sizes, values = zip(*((x.size, count_values(x.call)) for x in batches), strict=True)
    unfitted = is_for_validation(torch.arange(count := sum(sizes))).nonzero()[:, 0]
    chosen = unfitted[:: len(unfitted) // (most_validated + 1) + 1]
    first, parts = 0, Spool[Batch]()
    for batch in batches:
        if len(rows := chosen[(chosen >= first) & (chosen < first + batch.size)] - first):
            parts.append(batch.rows(rows) if divisible else batch)
        first += batch.size
    # Batches of long inputs were halved to save memory, and must not be joined again.
    validation = Spool.of(rebatched(parts, batch_size, max(values))) if divisible else parts
    return Calibration(batches, count, validation, divisible, sum(values))


def with_fewer_examples(calibration: Calibration, count: int, validated: int) -> Calibration:
    """Keep evenly spread batches with about `count` examples. Some of the rest join validation."""
    batches, whole = calibration.batches, len(calibration.batches)
    kept = np.linspace(0, whole - 1, -(-whole * count // calibration.count)).round().astype(int)
    size = max(each.size for each in batches)
    fewer = calibration_of(Spool.of(batches[n] for n in kept.tolist()), calibration.divisible, size)
    missing = max(validated - sum(each.size for each in fewer.validation), 0)
    spare = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(whole), kept))
    for number in spare[: missing // size].tolist():
        fewer.validation.append(batches[number])
    return fewer


def repair(
    edit: Edit,
    statistics: Statistics,
    calibration: Calibration,
    workdir: Workdir,
    progress: Progress,
) -> Repaired:
    if calibration.count <= _TOO_FEW_EXAMPLES or not edit.needs_repair:
        return Repaired(edit, *edit.applied())
    analysis, (small, plan) = edit.analysis, edit.pruned()

    def refit_in_place() -> None:
        parts = edit.kept, list(edit.removed), statistics, calibration.batches
        bfloat16 = passes_in_bfloat16(analysis, calibration)
        with fast_products(analysis, calibration):
            refit(small, analysis, *parts, progress, edit.ranks, bfloat16)

    # The model may have been trained since the workdir's own key was made.
    weights = workdir.folder and fingerprint([analysis.model])[:12]
    key = replace(edit, quantization=None, reductions=()).key
    # A repair that may be cut short must not stand in for a whole one.
    cached_repair(
        workdir, f"{key}-{weights}{'-timed' * progress.clock.is_limited}", small, refit_in_place
    )
    if not any(tensor.isnan().any() for tensor in named_tensors(small).values()):
        with freeing_copies(small):
            small, plan = edit.finished(small, plan)
        if _is_closer(small, edit, calibration):
            return Repaired(edit, small, plan)
    return Repaired(edit, *edit.applied())


def _is_closer(repaired: nn.Module, edit: Edit, calibration: Calibration) -> bool:
    """Whether the repair lowers the loss. Fewer examples must show a clearer gain."""
    original, *others = map(throwaway, (edit.analysis.model, repaired, edit.unrepaired()))
    totals, count = np.zeros(2), 0
    for call in (batch.call for batch in islice(calibration.validation, _CHECKED_BATCHES)):
        with quick_exact_products(original):
            expected, count = call.outputs(original), count + call.size
            totals += [output_loss(expected, call.outputs(each), call) for each in others]
        if count >= _ENOUGH_FOR_HALF and totals[0] < totals[1] / 2:
            break
    return totals[0] * (count + 1) <= totals[1] * count
