"""Refitting a cut model by least squares, layer by layer from input to output.

A layer's inputs come from the cut model as refitted so far, and its targets from the original.
So each layer also corrects the errors of earlier ones. The cut model runs once, a layer at a time.
"""

from collections.abc import Collection, Sequence
from contextlib import closing
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._data.batches import Batch
from secateurs._data.heap import trim_heap
from secateurs._data.models import named_tensors
from secateurs._data.spool import Spool
from secateurs._fit.precision import exact_products
from secateurs._fit.repair.activation import through_activation
from secateurs._fit.repair.cursor import Cursor
from secateurs._fit.repair.experts import refit_experts
from secateurs._fit.repair.recurrence import forced_change, is_recurrent
from secateurs._fit.repair.ridge import Fold, best_fit
from secateurs._fit.repair.samples import LayerSamples, RowSample
from secateurs._fit.repair.truncation import truncation
from secateurs._fit.statistics import Statistics
from secateurs._graph.analysis import Analysis
from secateurs._graph.branches import Branch
from secateurs._graph.surgery.apply import plain
from secateurs._graph.surgery.factored import Ranks
from secateurs._graph.surgery.reparametrized import assign, can_assign
from secateurs._graph.trace.nodes import Value
from secateurs._graph.trace.replay import Program, Programs
from secateurs._graph.trace.sites import Site, owns_weight
from secateurs._graph.trace.tails import offset_of
from secateurs._progress import Progress

# One example in so many is kept for validating the fits. It is the same for all layers: if one were
# fitted to it, later layers would find it easier than a new example, and would overfit.
VALIDATE_EVERY = 8


def is_for_validation(examples: Tensor) -> Tensor:
    """Return which calibration examples, given by number, are kept for validation."""
    return examples % VALIDATE_EVERY == 1


def refittable(analysis: Analysis) -> set[str]:
    """Return the layers that own their weight and are not protected."""
    return {
        key
        for key in analysis.layers
        if owns_weight(analysis.trace, analysis.layers, key)
        and key.partition("#")[0] not in analysis.protected
        and key not in analysis.routed  # `refit_experts` repairs these
    }


def refit(
    small: nn.Module,
    analysis: Analysis,
    kept: np.ndarray,
    removed: list[Branch],
    statistics: Statistics,
    batches: Spool[Batch],
    progress: Progress,
    ranks: Ranks | None = None,
    bfloat16: bool = False,
) -> None:
    """Refit the layers of `small` in place, so that they reproduce the original's activations.

    The layers in `ranks` are also truncated to that rank, but stay one matrix each.
    """
    rank_of = {f"{path}.weight": rank for path, rank in (ranks or {}).items()}
    keys = _layers_to_refit(small, analysis, kept, removed, rank_of.keys())
    with exact_products():
        refit_experts(small, analysis, kept, statistics.layers)
    programs = Programs(plain(small), live_routing=True, bfloat16=bfloat16)
    own = [programs(batch.call) for batch in batches]
    sizes = [batch.size for batch in batches]
    for key in [*filter(statistics.layers.__contains__, keys)]:
        if is_recurrent(analysis.trace, analysis.layers[key]):
            is_fitted = _force_original_states(small, key, own, analysis, kept, statistics)
            if is_fitted and key not in rank_of:
                keys.remove(key)
    with closing(Cursor(own, batches)) as student:
        for key in progress.over(keys, "Refitting the layers"):
            trim_heap()
            # Once the time is up, the remaining layers keep their weights.
            if key in statistics.layers and not progress.clock.is_up:
                samples = LayerSamples(
                    key, _kept_weights(analysis, key, kept).any(2), statistics, student
                )
                _refit_layer(small, samples, sizes, analysis.protected, rank_of.get(key))


def _layers_to_refit(
    small: nn.Module,
    analysis: Analysis,
    kept: np.ndarray,
    removed: list[Branch],
    factored: Collection[str],
) -> list[str]:
    """Return the layers whose input the cut has changed, in the order in which they run."""
    flow, gone = analysis.flow, {node for branch in removed for node in branch.nodes}
    touched = {value for node in gone for value in node.outputs}
    touched.update(site.output for key in factored for site in analysis.layers[key])
    for node in analysis.trace.nodes:
        if any(
            v in touched or not all(kept[a].all() for a in flow.labels_of([v])) for v in node.inputs
        ):
            touched.update(node.outputs)
    allowed = refittable(analysis)
    return [
        key
        for key, sites in analysis.layers.items()
        if key in allowed
        and sites[0].node not in gone
        and (key in factored or any(site.input in touched for site in sites))
        and can_assign(small, key.partition("#")[0])
    ]


def _kept_weights(analysis: Analysis, key: str, kept: np.ndarray) -> Tensor:
    """Return which of the original layer's (groups, outputs, columns) are kept."""
    site = analysis.layers[key][0]
    mask = torch.ones(site.weight.shape, dtype=torch.bool)
    for dim, labels in enumerate(analysis.flow.axes[site.weight]):
        if labels is not None:
            mask.movedim(dim, 0)[torch.from_numpy(~kept[labels])] = False
    return site.weight_matrix(mask)


class _Layer(NamedTuple):
    """Where a layer of the cut model keeps its weight and its offset."""

    program: Program
    site: Site
    offset: tuple[Value, int] | None

    @property
    def weight(self) -> Tensor:
        return self.program.tensor(self.site.weight, {})


def _find(key: str, programs: Sequence[Program], protected: set[str]) -> _Layer | None:
    program = next((each for each in programs if key in each.layers), None)
    if program is None:
        return None
    offset = offset_of(program.trace, program.layers[key])
    if offset and program.trace.weight_views[offset[0]] in protected:
        offset = None
    return _Layer(program, program.layers[key][0], offset)


def _apply(small: nn.Module, layer: _Layer, change: Tensor | None) -> None:
    if change is None:
        return
    program, site, offset = layer
    view = site.weight_view(layer.weight)
    view += change[:, :-1].mT.reshape(view.shape)
    changed = [site.weight]
    if offset:
        program.tensor(offset[0], {}).add_(change[:, -1].flatten(), alpha=offset[1])
        changed.append(offset[0])
    for name in map(program.trace.weight_views.__getitem__, changed):
        assign(small, name, program.weights[name])


def _force_original_states(
    small: nn.Module,
    key: str,
    programs: Sequence[Program],
    analysis: Analysis,
    kept: np.ndarray,
    statistics: Statistics,
) -> bool:
    """Return whether the layer has changed."""
    if (layer := _find(key, programs, analysis.protected)) is None:
        return False
    site = analysis.layers[key][0]
    original = Program(analysis.trace, named_tensors(plain(analysis.model)))
    matrix = site.weight_matrix(original.tensor(site.weight, {}).detach())
    mask, inputs = _kept_weights(analysis, key, kept), statistics.layers[key].inputs
    _apply(small, layer, change := forced_change(matrix, mask, inputs, layer.offset is not None))
    return change is not None


def _refit_layer(
    small: nn.Module,
    samples: LayerSamples,
    sizes: list[int],
    protected: set[str],
    rank: int | None,
) -> None:
    if (layer := _find(samples.key, samples.student.programs, protected)) is None:
        return
    with_offset = layer.offset is not None
    _apply(small, layer, _best_change(samples, sizes, with_offset))
    if rank:
        matrix = layer.site.weight_matrix(layer.weight)[0].float()
        _apply(small, layer, truncation(samples, matrix, rank, with_offset))


def _best_change(samples: LayerSamples, sizes: list[int], with_offset: bool) -> Tensor | None:
    """Return the change to the layer's weights and bias, or None if no change helps."""
    folds = Fold(), Fold()
    with closing(Spool[RowSample]()) as training, closing(Spool[RowSample]()) as validation:
        for batch, first in enumerate(accumulate(sizes[:-1], initial=0)):
            for whole in samples.in_batch(batch):
                is_validation = is_for_validation(first + (whole.position * sizes[batch]).long())
                for fold, activated, chosen in zip(
                    folds, (training, validation), (~is_validation, is_validation), strict=True
                ):
                    each = whole.rows(chosen)
                    fold.add(each.inputs, each.errors, each.weight)
                    if each.preactivations is not None and len(each.weight):
                        activated.append(each)
        if (fit := best_fit(*folds, with_offset)) is None:
            return None
        if not validation:
            return fit.change
        return through_activation(fit, samples.responses[0], training, validation)
