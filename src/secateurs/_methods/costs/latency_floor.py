"""Saying, before the long work, how much time pruning could save at most."""

import math

import numpy as np

from secateurs._graph.analysis import Analysis
from secateurs._methods.costs.latency import LatencyModel
from secateurs._methods.costs.steps import width_choices
from secateurs._methods.costs.terms import CostTerms, branch_effect, group_effects
from secateurs._progress import Progress
from secateurs._search.budget import Budget


def warn_of_latency_floor(
    analysis: Analysis, latency: LatencyModel, budget: Budget, progress: Progress
) -> list[str]:
    """Print and return a note if most of the time is beyond any cut, or the budget seems to be."""
    branches = [branch_effect(analysis, each) for each in analysis.branches]
    cost = latency.cost(CostTerms(analysis, [*group_effects(analysis), *branches]))
    narrowest = [width_choices(each, latency.table.step)[0] for each in analysis.coupling.groups]
    floor = cost(np.array(narrowest + [0] * len(branches))) / latency.total_ms
    wanted = min(1 / (budget.speedup or 1), (budget.latency_ms or math.inf) / latency.total_ms)
    if floor < min(0.5, wanted) or wanted >= 1:
        return []
    note = (
        f"About {floor:.0%} of the original's {latency.total_ms:.3g} ms is spent where no cut "
        f"reaches, so the best speed-up within reach is about {1 / floor:.2f}x."
    )
    progress.say(note)
    return [note]
