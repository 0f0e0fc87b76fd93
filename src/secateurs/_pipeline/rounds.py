"""Taking one cut apart into two."""

from dataclasses import replace

import numpy as np
from torch import nn

from secateurs._calibrate.statistics import Statistics
from secateurs._graph.analysis import analyse, verify
from secateurs._pipeline.choices import Choice, whole_choice
from secateurs._pipeline.factoring import open_to
from secateurs._pipeline.gathering import Gathering, gather
from secateurs._pipeline.job import Job
from secateurs._train.process_group import ProcessGroup


def halfway(choice: Choice) -> Choice | None:
    """Every width at the geometric mean, with all branches and full ranks."""
    analysis, count = choice.analysis, len(choice.orders)
    sizes = analysis.sizes
    sizes[:count] = np.ceil(np.sqrt(sizes[:count] * choice.sizes[:count]))
    kept = analysis.coupling.keeping(choice.orders, sizes[:count])
    analysis, sound = verify(analysis, kept)
    if kept.all() or not sound:
        return None
    return replace(whole_choice(analysis), sizes=sizes, kept=kept)


def rest_of_the_way(
    job: Job, middle: nn.Module, first: Choice, last: Choice
) -> tuple[Choice, Statistics] | None:
    """From the model that `first` made, to the units that `last` keeps."""
    before = last.analysis
    analysis, _ = open_to(analyse(middle, before.example), job.methods, before.uniform)
    axes = {name: before.flow.axes[value] for value, name in before.trace.weights.items()}
    unit_of, going, staying = analysis.coupling.unit_of, set(), {-1}
    for value, name in analysis.trace.weights.items():
        for new, old in zip(analysis.flow.axes[value], axes[name], strict=True):
            if new is not None and old is not None:
                stays = last.kept[old][first.kept[old]]
                going.update(unit_of[new[~stays]].tolist())
                staying.update(unit_of[new[stays]].tolist())
    removed = {branch.last_layer for branch in last.removed}
    flags = [branch.last_layer not in removed for branch in analysis.branches]
    if going & staying or flags.count(False) != len(removed):
        return None
    analysis, sound = verify(analysis, kept := ~np.isin(unit_of, list(going)))
    if not sound:
        return None
    analysis, sizes = replace(analysis, protected=before.protected), analysis.sizes
    known = np.append(analysis.coupling.widths_kept(kept), flags)
    sizes[: len(known)] = known
    statistics = gather(Gathering(0), ProcessGroup(), analysis, job.examples, job.progress)
    return replace(last, analysis=analysis, sizes=sizes, kept=kept), statistics
