"""Surgery alone, without data."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from secateurs._api.analysed import analyse_inputs
from secateurs._audit.costs.timed import counted
from secateurs._data.calls import Forward
from secateurs._data.devices import device_of, moved
from secateurs._data.isolation import isolated
from secateurs._errors import SecateursError, require_number
from secateurs._graph.analysis import Analysis
from secateurs._graph.protection import Protect
from secateurs._graph.verify.uniform import linked_groups, verify_linked, with_size_fields
from secateurs._methods.channels.magnitude import magnitude_orders
from secateurs._methods.channels.method import Channels
from secateurs._methods.edit import STALE_CONFIG, Edit
from secateurs._methods.lowrank import LowRank, ranks_without_data
from secateurs._methods.protocol import Method
from secateurs._methods.registry import MethodRequest, applicable, read_methods
from secateurs._papers.criteria.weights import BY_WEIGHTS
from secateurs._papers.masked import masked
from secateurs._papers.options import read_criterion
from secateurs._papers.units import find_units
from secateurs._papers.weight_masks import MASKS
from secateurs._report.figures import Figures
from secateurs._report.report import Report
from secateurs._runtimes.registry import open_runtime
from secateurs._runtimes.target import Target
from secateurs._search.budget import Budget
from secateurs._store.result import Result, unmeasured_result


def prune(
    model: nn.Module,
    inputs: Any,
    *,
    remove: float = 0.3,
    methods: Sequence[str] = ("prune",),
    criterion: str | Mapping[str, Mapping[str, Any]] | None = None,
    forward: Forward | None = None,
    protect: Protect = None,
    uniform: bool = False,
) -> Result:
    """Remove a share of every group's units, those with the smallest weights.

    The weights that stay keep their values and nothing is repaired, so expect to fine-tune.

    Args:
        model: Any module. It is not changed.
        inputs: One call's arguments: a tensor, a tuple or list of them, or a mapping of keywords.
        remove: The share of each group to remove. It is rounded up, but one unit always stays.
        methods: "prune", "lowrank" or both. "lowrank" removes that share of the weights of the
            layers that can be factored, by one threshold on their singular values.
        criterion: The name of a published way to rank units by their weights, or to zero single
            weights; or a mapping from that name to its options.
        forward: A function of the model and the inputs, which returns the outputs that matter.
        protect: Modules, or patterns of their names, whose tensors stay whole.
        uniform: For a Hugging Face model, cut only in ways that its config can describe, so that
            `save_pretrained` and `from_pretrained` work.
    """
    require_number("remove", remove, lambda share: 0 <= share < 1, "a share from 0 to below 1")
    names = read_methods(methods, ("prune", "lowrank"))
    name, options = read_criterion(criterion)
    if name and ("prune" not in names or (name in MASKS and "lowrank" in names)):
        raise SecateursError(f"The criterion '{name}' does not go with methods={methods!r}.")
    if name and name not in (*BY_WEIGHTS, *MASKS):
        raise SecateursError(f"The criterion '{name}' needs data. Use it in shrink.")
    with isolated():
        analysis = analyse_inputs(model, inputs, forward, protect)
        if name in MASKS:
            result = masked(analysis, remove, name, options)
            moved(result.model, device_of(model))
            return result
        analysis = with_size_fields(analysis, uniform)
        named = MethodRequest(names, Budget(params=1), uniform).select(open_runtime(Target()))
        usable = applicable([each for each in named if each in (Channels, LowRank)], analysis)
        edit = (
            _narrowed(analysis, remove, name, usable)
            if Channels in usable
            else Edit.nothing(analysis)
        )
        if LowRank in usable and remove:
            edit = replace(edit, ranks=ranks_without_data(edit, remove))
        small, plan = edit.applied()
        before, after = (counted(each, analysis.call) for each in (analysis.model, small))
        notes = (STALE_CONFIG,) * edit.stale_config
    for note in notes:
        warnings.warn(note, stacklevel=2)
    report = Report(Figures(original=before, candidate=after, notes=notes))
    return unmeasured_result(moved(small, device_of(model)), plan, report, analysis.example)


def _narrowed(
    analysis: Analysis, remove: float, criterion: str, methods: list[type[Method]]
) -> Edit:
    """Cut every group, again with fewer groups for as long as the model's code cannot follow."""
    while True:
        analysis, links = linked_groups(analysis)
        applicable(methods, analysis)
        widths = _reduced(analysis.coupling.widths, links, remove)
        kept = analysis.coupling.keeping(_orders(analysis, criterion), widths)
        analysis, is_sound = verify_linked(analysis, kept, links)
        if is_sound:
            return Edit(analysis, kept)


def _orders(analysis: Analysis, criterion: str) -> list[np.ndarray]:
    if not criterion or not analysis.coupling.groups:
        return magnitude_orders(analysis)
    units = find_units(analysis)
    return units.orders(*(BY_WEIGHTS[name](units, analysis.tensors) for name in (criterion, "l2")))


def _reduced(widths: np.ndarray, links: list[list[int]], remove: float) -> np.ndarray:
    reduced = widths.copy()
    for link in links:
        steps = math.gcd(*widths[link])
        # Rounded first, or 0.3 of 10 would be a little over 3.
        reduced[link] = widths[link] // steps * max(1, steps - math.ceil(round(remove * steps, 9)))
    return reduced
