"""Cutting only in ways that a Hugging Face config can describe.

A config has one number for all the layers, so the groups under one number must keep the same share.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from secateurs._data.calls import Call
from secateurs._data.models import all_names
from secateurs._errors import SecateursError, option
from secateurs._graph.analysis import Analysis, verify
from secateurs._graph.rules.labels import Pin
from secateurs._graph.surgery.configs import (
    Edits,
    SizeField,
    describing_edits,
    find_size_fields,
    has_config,
)


def _undescribed() -> Pin:
    return Pin(f"{option('uniform', True)}, and the config cannot describe another size for them")


def with_size_fields(analysis: Analysis, uniform: bool) -> Analysis:
    """Add to the analysis the fields of the model's config that set its sizes."""
    if not has_config(analysis.model):
        if uniform:
            raise SecateursError(
                f"{option('uniform', True)} makes a cut that a Hugging Face config can describe, "
                f"but {type(analysis.model).__name__} has no such config. Leave the option out."
            )
        return analysis
    coupling = analysis.coupling
    lengths = {
        len(a) for a in analysis.flow.labels_of(analysis.trace.weights) if coupling.can_cut(a)
    }
    return replace(
        analysis, size_fields=tuple(find_size_fields(analysis.model, lengths)), uniform=uniform
    )


def linked_groups(analysis: Analysis) -> tuple[Analysis, list[list[int]]]:
    """Return the sets of groups that must keep the same share, and pin what no field describes."""
    while analysis.uniform:
        groups_on = _groups_by_axis(analysis)
        usable = [
            size_field
            for size_field in analysis.size_fields
            if all(-1 not in groups_on.get(a, {-1}) for a in size_field.axes)
        ]
        covered = set().union(*(size_field.axes for size_field in usable))
        links = _merged(len(analysis.coupling.groups), usable, groups_on)
        stuck = {group for axis in groups_on.keys() - covered for group in groups_on[axis]} - {-1}
        stuck.update(*(link for link in links if math.gcd(*analysis.coupling.widths[link]) == 1))
        if not stuck:
            return analysis, links
        analysis = analysis.pinning(stuck, _undescribed())
    return analysis, [[group] for group in range(len(analysis.coupling.groups))]


def config_edits(analysis: Analysis, kept: np.ndarray) -> Edits | None:
    """Return the config edits that describe a cut, or None if the config cannot."""
    if kept.all():
        return {}
    counts = zip(
        analysis.coupling.widths.tolist(), analysis.coupling.widths_kept(kept).tolist(), strict=True
    )
    return describing_edits(
        analysis.model,
        analysis.unrepaired(kept),
        list(analysis.size_fields),
        set(counts),
        analysis.call,
    )


def verify_linked(
    analysis: Analysis, kept: np.ndarray, links: list[list[int]], calls: Sequence[Call] = ()
) -> tuple[Analysis, bool]:
    """Verify a cut, and with `uniform` also by the config's rules, such as divisibility."""
    analysis, valid = verify(analysis, kept, calls)
    if not valid or not analysis.uniform or config_edits(analysis, kept) is not None:
        return analysis, valid
    group_of = analysis.coupling.group_of_label
    cut = [link for link in links if np.isin(group_of[~kept], link).any()]
    fixing = (
        link for link in cut if config_edits(analysis, kept | np.isin(group_of, link)) is not None
    )
    return analysis.pinning(next(fixing, cut[0]), _undescribed()), False


def _groups_by_axis(analysis: Analysis) -> dict[tuple[str, int], set[int]]:
    """Return the groups on each axis of the state dict, with -1 for channels that stay."""
    values = {id(analysis.tensors[name]): value for value, name in analysis.trace.weights.items()}
    keys = analysis.plain_model.state_dict().keys()
    return {
        (key, dim): set(analysis.coupling.group_of_label[labels].tolist())
        for key, tensor in all_names(analysis.plain_model).items()
        if key in keys and id(tensor) in values
        for dim, labels in enumerate(analysis.flow.axes[values[id(tensor)]])
        if labels is not None
    }


def _merged(
    count: int, size_fields: list[SizeField], groups_on: dict[tuple[str, int], set[int]]
) -> list[list[int]]:
    links = [{group} for group in range(count)]
    for size_field in size_fields:
        if together := set().union(*(groups_on[axis] for axis in size_field.axes)):
            touched = [link for link in links if link & together]
            links = [link for link in links if not link & together] + [set().union(*touched)]
    return sorted(map(sorted, links))
