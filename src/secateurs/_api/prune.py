"""Surgery alone, without data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from secateurs._data.calls import Forward
from secateurs._data.isolation import isolated
from secateurs._errors import SecateursError, require_number
from secateurs._evaluate.figures import Figures, ModelFigures
from secateurs._evaluate.report import Report
from secateurs._graph.analysis import Analysis
from secateurs._graph.protection import Protect
from secateurs._graph.verify.uniform import linked_groups, verify_linked
from secateurs._methods.channels.magnitude import magnitude_orders
from secateurs._papers.criteria.weights import BY_WEIGHTS
from secateurs._papers.units import find_units
from secateurs._papers.weight_masks import MASKS
from secateurs._pipeline.approach import read_criterion
from secateurs._pipeline.common import (
    analyse_inputs,
    counted,
    final_cut,
    operate,
    require_groups,
    warn_about_config,
)
from secateurs._pipeline.factoring import factor, open_to, ranks_without_data
from secateurs._pipeline.masking import masked
from secateurs._pipeline.methods import read_methods
from secateurs._store.result import Result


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
    allowed = read_methods(methods, ("prune", "lowrank"))
    name, options = read_criterion(criterion)
    if name and (not allowed.prune or (name in MASKS and allowed.lowrank)):
        raise SecateursError(f"The criterion '{name}' does not go with methods={methods!r}.")
    if name and name not in (*BY_WEIGHTS, *MASKS):
        raise SecateursError(f"The criterion '{name}' needs data. Use it in shrink.")
    with isolated():
        analysis = analyse_inputs(model, inputs, forward, protect)
        if name in MASKS:
            return masked(analysis, remove, name, options)
        analysis, allowed = open_to(analysis, allowed, uniform)
        sound = False
        while not sound:
            analysis, links = linked_groups(analysis)
            if not allowed.lowrank:
                require_groups(analysis)
            sizes = _reduced(analysis.sizes, links, remove if allowed.prune else 0)
            orders = _orders(analysis, name)
            kept = analysis.coupling.keeping(orders, sizes[: len(orders)])
            analysis, sound = verify_linked(analysis, kept, links)
        ranks, densities = ranks_without_data(analysis, kept, remove)
        sizes[len(sizes) - len(densities) :] = densities
        cut, notes = final_cut(analysis, kept, {}, bool(ranks))
        small, plan = operate(analysis, cut)
        plan = factor(small, plan, ranks)
    figures = Figures(
        original=ModelFigures(**counted(analysis, analysis.sizes, analysis.model)),
        candidate=ModelFigures(**counted(analysis, sizes, small)),
        notes=tuple(notes),
    )
    warn_about_config(notes)
    return Result(small, plan, Report(figures), analysis.example, None)


def _orders(analysis: Analysis, criterion: str) -> list[np.ndarray]:
    if not criterion or not analysis.coupling.groups:
        return magnitude_orders(analysis)
    units = find_units(analysis)
    return units.orders(*(BY_WEIGHTS[name](units, analysis.tensors) for name in (criterion, "l2")))


def _reduced(sizes: np.ndarray, links: list[list[int]], remove: float) -> np.ndarray:
    reduced = sizes.copy()
    for link in links:
        steps = math.gcd(*sizes[link])
        # Rounded first, or 0.3 of 10 would be a little over 3.
        reduced[link] = sizes[link] // steps * max(1, steps - math.ceil(round(remove * steps, 9)))
    return reduced
