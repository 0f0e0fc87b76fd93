"""Dividing one cut into two rounds."""

from dataclasses import replace

import numpy as np
from torch import nn

from secateurs._graph.analysis import analyse, verify
from secateurs._graph.experts import with_experts
from secateurs._graph.verify.uniform import with_size_fields
from secateurs._methods.edit import Edit


def first_round(edit: Edit) -> Edit | None:
    """Cut each width to the geometric mean of before and after. All branches and ranks stay."""
    if edit.kept.all():
        return None
    coupling = edit.analysis.coupling
    widths = np.ceil(np.sqrt(coupling.widths * coupling.widths_kept(edit.kept))).astype(int)
    analysis, is_sound = verify(edit.analysis, kept := coupling.keeping(edit.orders, widths))
    return Edit(analysis, kept) if is_sound and not kept.all() else None


def second_round(middle: nn.Module, first: Edit, whole: Edit) -> Edit | None:
    """Return the edit from the model that `first` made to the units that `whole` keeps."""
    before = whole.analysis
    analysis = analyse(middle, before.example)
    analysis = with_size_fields(
        with_experts(analysis) if before.experts else analysis, before.uniform
    )
    axes = {name: before.flow.axes[value] for value, name in before.trace.weights.items()}
    unit_of, going, staying = analysis.coupling.unit_of, set(), {-1}
    for value, name in analysis.trace.weights.items():
        for new, old in zip(analysis.flow.axes[value], axes[name], strict=True):
            if new is not None and old is not None:
                stays = whole.kept[old][first.kept[old]]
                going.update(unit_of[new[~stays]].tolist())
                staying.update(unit_of[new[stays]].tolist())
    last_layers = {branch.last_layer for branch in whole.removed}
    removed = [branch for branch in analysis.branches if branch.last_layer in last_layers]
    if going & staying or len(removed) != len(last_layers):
        return None
    analysis, is_sound = verify(analysis, kept := ~np.isin(unit_of, list(going)))
    analysis = replace(analysis, protected=before.protected)
    second = replace(whole, analysis=analysis, kept=kept, removed=removed)
    return second if is_sound and not (before.uniform and second.stale_config) else None
