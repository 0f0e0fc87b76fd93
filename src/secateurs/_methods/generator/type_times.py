"""Timing each type of weight as a whole model, since a few layers would stay in the CPU's cache."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from secateurs._fit.precision import is_large_generator
from secateurs._fit.weight_types import WeightType
from secateurs._methods.faster_cuts import TIME_EXPONENT, TIME_STEP
from secateurs._progress import Progress
from secateurs._runtimes.generation import GeneratorRuntime
from secateurs._runtimes.protocol import Artifact
from secateurs._runtimes.timing import ROUGH
from secateurs._search.allocator import Problem, allocate
from secateurs._search.budget import SIZE, TIME, Budget

_LEAST_TO_TIME = 0.2  # the share of the weights that a type must suit


def weighs_time(budget: Budget, parameters: int) -> bool:
    """Under a size budget too, unless the model is so small that overheads set its time."""
    return TIME in budget.costs or (budget.costs == {SIZE} and is_large_generator(parameters))


def preferring_fast_types(problem: Problem, budget: Budget, size: int) -> Problem:
    """For a budget in size alone, also limit the time, as far as that is worth its loss."""
    if budget.costs != {SIZE} or not budget.size_mb:
        return problem
    limit = {SIZE: budget.size_mb * 1e6 / size}
    found, scores = allocate(problem, limit), dict[float, float]()
    while found.fits and found.config:
        time = found.shares[TIME]
        scores[time] = found.loss * time**TIME_EXPONENT
        if scores[time] > 2 * min(scores.values()):
            break
        found = allocate(problem, limit | {TIME: time * TIME_STEP})
    if not scores:
        return problem
    return replace(problem, preferred={TIME: min(scores, key=scores.__getitem__) / TIME_STEP**0.25})


def type_times(
    original: Artifact,
    runtime: GeneratorRuntime,
    draft: Callable[[dict[str, WeightType]], Artifact],
    shapes: Mapping[str, Sequence[int]],
    types: Sequence[WeightType],
    progress: Progress,
) -> dict[str, float]:
    """Return the share of the original's time for a token that one weight of each type takes.

    `shapes` are those of the weights by which each token is multiplied.
    """
    total = sum(map(math.prod, shapes.values()))
    times = {runtime.float_type.name: 1 / total}
    # The others are timed beside the first, which opens sooner than the original does.
    base, base_share, base_time, base_types = original, 1.0, 1 / total, dict[str, WeightType]()
    for kind in progress.over(sorted(types, key=lambda x: (x.tile, -x.bits)), "Timing the types"):
        suited = {key: kind for key, shape in shapes.items() if shape[-1] % kind.tile == 0}
        if (count := sum(math.prod(shapes[key]) for key in suited)) < _LEAST_TO_TIME * total:
            continue
        built = draft(base_types | suited)
        share = base_share / runtime.time(base, built, ROUGH).speedup
        times[kind.name] = max(base_time + (share - base_share) / count, 0.02 / total)
        if not base_types:
            base, base_share, base_time, base_types = built, share, times[kind.name], suited
    timed = [each for each in (*types, runtime.float_type) if each.name in times]
    known = np.array(sorted((each.bits, times[each.name]) for each in timed)).T
    return {x.name: float(np.interp(x.bits, *known)) for x in types} | times
