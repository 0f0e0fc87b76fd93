"""Factoring a layer into two thinner ones: one decision for each layer's rank.

An option is the size of the factors, in parts of the layer's own size. It becomes a rank only in
the edit, when the layer's widths are known.
"""

from dataclasses import replace

import numpy as np

from secateurs._errors import option
from secateurs._fit.repair.refit import refittable
from secateurs._fit.spectra import rank_losses, welore_ranks
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.factored import Ranks, break_even, can_factor, layer_matrix
from secateurs._methods.costs.latency import LatencyModel
from secateurs._methods.costs.terms import Effect
from secateurs._methods.edit import Edit
from secateurs._methods.protocol import Decision, Method
from secateurs._runtimes.protocol import Artifact, ModuleRuntime
from secateurs._search.allocator import Config
from secateurs._search.budget import TIME

_WHOLE, _STEPS = 8192, 32  # the parts of a layer, and the evenly spaced options among them
_GAP = 10  # the ratio of two neighbouring squared singular values that is worth an option
_RANK_STEP = 4  # Higher ranks are multiples of this when time is to be saved.


class LowRank(Method):
    name, subject = "lowrank", "factoring layers"

    @classmethod
    def conflict(
        cls, runtime: ModuleRuntime, uniform: bool, original: Artifact | None
    ) -> str | None:
        reason = (
            f"No config describes a factored layer: drop 'lowrank' or {option('uniform', True)}."
        )
        return reason if uniform else None

    @classmethod
    def obstacle(cls, analysis: Analysis) -> str | None:
        if _factorable(analysis):
            return None
        return (
            "'lowrank' needs a linear layer or an ungrouped convolution that is called as a "
            "module, and is not protected or tied."
        )

    def decisions(self, analysis: Analysis) -> list[Decision]:
        layers, decisions = self.baseline.statistics.layers, []
        weights = {name: value for value, name in analysis.trace.weights.items()}
        for path in _factorable(analysis):
            if (key := f"{path}.weight") not in layers:
                continue
            even = break_even(layer_matrix(analysis.model, path).shape)
            options = _options(by_rank := rank_losses(analysis, key, layers[key]), even)
            ranks = options * even / _WHOLE
            losses = by_rank[ranks.astype(int)]
            losses[-1] = 0
            nodes = frozenset(site.node for site in analysis.layers[key])
            effect = Effect(_WHOLE, products=nodes, tensors=frozenset([weights[key]]))
            usable = ranks >= 1
            decisions.append(
                Decision(f"rank/{path}", options[usable], losses[usable], effect, path)
            )
        return decisions

    def for_target(self, decision: Decision, latency: LatencyModel | None) -> Decision:
        """Keep the sizes at which two layers run faster than the one."""
        if latency is None:
            return decision
        overhead = _WHOLE * latency.factoring_overhead(f"{decision.detail}.weight")
        charged = np.minimum(np.arange(_WHOLE + 1) + overhead, _WHOLE)
        useful = (charged[decision.options] < _WHOLE) | (decision.options == _WHOLE)
        options, losses = decision.options[useful], decision.losses[useful]
        return replace(decision, options=options, losses=losses, charged=charged)

    def edit(self, edit: Edit, decisions: list[Decision], config: Config) -> Edit:
        narrow, ranks = edit.unrepaired(), {}
        present = dict(narrow.named_parameters())
        for decision in decisions:
            if decision.is_changed(config) and f"{(path := decision.detail)}.weight" in present:
                even = break_even(layer_matrix(narrow, path).shape)
                if (rank := max(1, int(even * config[decision.key] / _WHOLE))) < even:
                    is_rounded = TIME in self.budget.costs and rank > _RANK_STEP
                    ranks[path] = rank - rank % _RANK_STEP * is_rounded
        return replace(edit, ranks=ranks)


def ranks_without_data(edit: Edit, remove: float) -> Ranks:
    """Remove that share of the factorable layers' weights, by their singular values alone."""
    narrow, paths = edit.unrepaired(), _factorable(edit.analysis)
    found = welore_ranks([layer_matrix(narrow, path) for path in paths], remove)
    return {path: rank for path, rank in zip(paths, found, strict=True) if rank}


def _options(losses: np.ndarray, even: float) -> np.ndarray:
    """Even steps, and each rank after which the spectrum falls away, as a low-rank layer's does."""
    squares = np.maximum(-np.diff(losses), np.finfo(np.float32).eps ** 2 * losses[0])
    at_gaps = 1 + np.flatnonzero(squares[:-1] > _GAP * squares[1:])
    ranks = np.union1d(np.floor(np.arange(1, _STEPS) * even / _STEPS), at_gaps[at_gaps < even])
    return np.union1d(np.ceil(ranks * _WHOLE / even).astype(int), [_WHOLE])


def _factorable(analysis: Analysis) -> list[str]:
    """List the paths of the modules whose rank may be lowered."""
    allowed, paths = refittable(analysis), []
    for key, sites in analysis.layers.items():
        path, _, name = key.rpartition(".")
        if key not in allowed or name != "weight" or not path:
            continue
        layer, find = analysis.model.get_submodule(path), analysis.plain_model.get_submodule
        # A parent that applies the weight itself would have to multiply the factors each time.
        is_called = all(find(site.node.scope.path) is find(path) for site in sites)
        if is_called and can_factor(layer) and break_even(layer_matrix(layer).shape) > 1:
            paths.append(path)
    return paths
