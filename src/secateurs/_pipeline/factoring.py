"""Which layers may be factored, and from the allocator's densities to ranks."""

from dataclasses import replace

import numpy as np
from torch import nn

from secateurs._allocate.widths import LossCurve
from secateurs._calibrate.spectra import rank_losses, welore_ranks
from secateurs._calibrate.statistics import Statistics
from secateurs._errors import SecateursError
from secateurs._graph.analysis import DENSE, Analysis
from secateurs._graph.surgery.factored import (
    Ranks,
    break_even,
    can_factor,
    layer_matrix,
    swap_in_factors,
)
from secateurs._graph.surgery.plan import Cut, Plan, extended
from secateurs._graph.verify.uniform import with_knobs
from secateurs._pipeline.common import require_groups
from secateurs._pipeline.methods import Methods
from secateurs._repair.refit import refittable

DENSITY_STEPS = 32
_RANK_STEP = 4  # of ranks above it, when time is to be saved


def open_to(analysis: Analysis, methods: Methods, uniform: bool) -> tuple[Analysis, Methods]:
    """The analysis for these methods, and those of them that have anything to work on."""
    if uniform and methods.lowrank:
        raise SecateursError(
            "No config describes a factored layer: drop 'lowrank' or uniform=True."
        )
    if methods == Methods(prune=True):
        require_groups(analysis)
    analysis = with_knobs(analysis, uniform)
    if methods.lowrank:
        analysis = _with_factorable(analysis)
    prunes = methods.prune and bool(analysis.coupling.groups)
    usable = replace(methods, prune=prunes, lowrank=bool(analysis.factorable))
    if usable == Methods():
        raise SecateursError(
            "The model has nothing to cut: 'lowrank' needs a linear layer or an ungrouped "
            "convolution that is called as a module, and is not protected or tied."
        )
    return analysis, usable


def _with_factorable(analysis: Analysis) -> Analysis:
    def qualifies(key: str) -> bool:
        path, _, name = key.rpartition(".")
        if name != "weight" or not path:
            return False
        layer = analysis.model.get_submodule(path)
        # A parent that applies the weight itself would have to multiply the factors each time.
        is_called = all(
            analysis.plain_model.get_submodule(site.node.scope.path)
            is analysis.plain_model.get_submodule(path)
            for site in analysis.layers[key]
        )
        return is_called and can_factor(layer) and break_even(layer_matrix(layer).shape) > 1

    allowed = refittable(analysis)
    keys = [key for key in analysis.layers if key in allowed and qualifies(key)]
    return replace(analysis, factorable=tuple(keys))


def density_menu(analysis: Analysis, statistics: Statistics, key: str) -> LossCurve:
    """A density is the factors' weights, in 32nds of the layer's own."""
    densities = np.arange(1, DENSITY_STEPS + 1)
    if key not in statistics.layers:
        return LossCurve(densities[-1:], np.zeros(1))
    even = break_even(layer_matrix(analysis.model, _path(key)).shape)
    ranks = (densities * even / DENSITY_STEPS).astype(int)
    losses = rank_losses(analysis, key, statistics.layers[key])[ranks]
    losses[-1] = 0
    return LossCurve(densities[ranks > 0], losses[ranks > 0])


def ranks_at(
    analysis: Analysis, densities: np.ndarray, narrow: nn.Module, is_timed: bool
) -> tuple[Ranks, np.ndarray]:
    """For the layers as they are in the narrow model. Also the densities that they come to."""
    ranks, present = {}, dict(narrow.named_parameters())
    for key, density in zip(analysis.factorable, densities, strict=True):
        if density < DENSE and key in present:
            even = break_even(layer_matrix(narrow, _path(key)).shape)
            rank = max(1, int(even * density / DENSE))
            if rank < even:
                ranks[_path(key)] = rank - rank % _RANK_STEP * (is_timed and rank > _RANK_STEP)
    return ranks, _densities(analysis, narrow, ranks)


def ranks_without_data(
    analysis: Analysis, kept: np.ndarray, remove: float
) -> tuple[Ranks, np.ndarray]:
    paths = [*map(_path, analysis.factorable)] if remove else []
    narrow = analysis.unrepaired(kept) if paths else analysis.model
    found = welore_ranks([layer_matrix(narrow, path) for path in paths], remove)
    ranks = {path: rank for path, rank in zip(paths, found, strict=True) if rank}
    return ranks, _densities(analysis, narrow, ranks)


def _densities(analysis: Analysis, narrow: nn.Module, ranks: Ranks) -> np.ndarray:
    shares = {p: rank / break_even(layer_matrix(narrow, p).shape) for p, rank in ranks.items()}
    return np.array([round(DENSE * shares.get(_path(key), 1)) for key in analysis.factorable], int)


def factor(small: nn.Module, plan: Plan, ranks: Ranks) -> Plan:
    """In place. Returns the plan with that round added."""
    swap_in_factors(small, ranks, keep_values=True)
    return extended(plan, small, small, Cut(ranks=ranks), {}) if ranks else plan


def _path(key: str) -> str:
    return key.removesuffix(".weight")
