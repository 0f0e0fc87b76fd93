"""Refitting a cut model by least squares, layer by layer from input to output.

A layer's inputs come from the cut model as refitted so far, and its targets from the original.
So each layer also mends what went wrong before it. Both models run once, in step.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._data.batches import Batch
from secateurs._data.spool import Spool
from secateurs._progress import Progress
from secateurs._recover.cursor import Cursor
from secateurs._recover.residual import leverage, nearby_tail, skip_rows
from secateurs._recover.ridge import Fold, best_change
from secateurs._scores.statistics import Rows, Statistics
from secateurs._structure.analysis import Analysis
from secateurs._structure.branches import Branch
from secateurs._structure.reparametrized import assign, can_assign
from secateurs._structure.replay import Live, Program, Programs
from secateurs._structure.sites import Site, owns_weight
from secateurs._structure.surgery import plain
from secateurs._structure.tails import offset_of

_CHECK_EVERY = 5  # one example in so many chooses the ridge


def refittable(analysis: Analysis) -> set[str]:
    return {
        key
        for key in analysis.layers
        if owns_weight(analysis.trace, analysis.layers, key)
        and key.partition("#")[0] not in analysis.protected
    }


def refit(
    small: nn.Module,
    analysis: Analysis,
    kept: np.ndarray,
    removed: list[Branch],
    statistics: Statistics,
    batches: Spool[Batch],
    progress: Progress,
) -> None:
    programs = Programs(plain(small))
    own = [programs(batch.call) for batch in batches]
    sizes = [batch.size for batch in batches]
    with (
        closing(Cursor(statistics.programs, batches)) as teacher,
        closing(Cursor(own, batches)) as student,
    ):
        for key in progress.over(_to_refit(small, analysis, kept, removed), "Refitting the layers"):
            if key in statistics.layers:
                layer = _Layer(key, _kept_outputs(analysis, key, kept), statistics.layers[key].rows)
                _refit_layer(small, layer, teacher, student, sizes, analysis.protected)


@dataclass(frozen=True)
class _Layer:
    key: str
    kept_outputs: Tensor  # a mask over (groups, outputs) of the original
    rows: dict[tuple[int, int], Rows]


def _to_refit(
    small: nn.Module, analysis: Analysis, kept: np.ndarray, removed: list[Branch]
) -> list[str]:
    """The layers whose input the cut has touched, in the order in which they run."""
    flow, gone = analysis.flow, {node for branch in removed for node in branch.nodes}
    touched = {value for node in gone for value in node.outputs}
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
        and any(site.input in touched for site in sites)
        and can_assign(small, key.partition("#")[0])
    ]


def _kept_outputs(analysis: Analysis, key: str, kept: np.ndarray) -> Tensor:
    site = analysis.layers[key][0]
    mask = torch.ones(site.weight.shape, dtype=torch.bool)
    for dim, labels in enumerate(analysis.flow.axes[site.weight]):
        if labels is not None:
            mask.movedim(dim, 0)[torch.from_numpy(~kept[labels])] = False
    return site.weight_matrix(mask).any(2)


def _refit_layer(
    small: nn.Module,
    layer: _Layer,
    teacher: Cursor,
    student: Cursor,
    sizes: list[int],
    protected: set[str],
) -> None:
    program = next((each for each in student.programs if layer.key in each.layers), None)
    if program is None:
        return
    sites = program.layers[layer.key]
    fitting, checking = Fold(), Fold()
    for batch, size in enumerate(sizes):
        for inputs, errors, rows in _errors(layer, teacher, student, batch):
            example = sum(sizes[:batch]) + rows.index * size // rows.among
            checks = example % _CHECK_EVERY == 1
            for fold, chosen in ((fitting, ~checks), (checking, checks)):
                fold.add(inputs[:, chosen], errors[:, chosen], rows.weight[chosen])

    offset = offset_of(program.trace, sites)
    if offset and program.trace.weight_views[offset[0]] in protected:
        offset = None
    change = best_change(fitting, checking, offset is not None)
    if change is None:
        return
    weight = sites[0].weight_view(program.tensor(sites[0].weight, {}))
    weight += change[:, :, :-1].reshape(weight.shape)
    changed = [sites[0].weight]
    if offset:
        program.tensor(offset[0], {}).add_(change[:, :, -1].flatten(), alpha=offset[1])
        changed.append(offset[0])
    for name in map(program.trace.weight_views.__getitem__, changed):
        assign(small, name, program.weights[name])


def _errors(
    layer: _Layer, teacher: Cursor, student: Cursor, batch: int
) -> Iterator[tuple[Tensor, Tensor, Rows]]:
    """At each site: the sampled input rows, and what the layer's output lacks there."""
    original, program = teacher.programs[batch], student.programs[batch]
    their_sites, sites = original.layers.get(layer.key), program.layers.get(layer.key)
    if not their_sites or not sites or len(sites) != len(their_sites):
        return
    theirs = teacher.at(batch, their_sites[0].node.index + 1)
    live = student.at(batch, sites[0].node.index)
    if theirs is None or live is None:
        return
    for number, (their_site, site) in enumerate(zip(their_sites, sites, strict=True)):
        rows = layer.rows[batch, number]
        if site.rows != rows.among:
            continue
        theirs = original.peek([their_site.output], theirs)
        live = program.peek(filter(None, [site.input, site.bias]), live)
        inputs = site.input_rows(program.tensor(site.input, live), rows.index).float()
        outputs = _outputs(program, site, inputs, live, rows.index)
        wanted = their_site.output_rows(theirs[their_site.output], rows.index)
        errors = _kept_part(wanted, layer, outputs) - outputs

        their_tail, tail = nearby_tail(original, their_site), nearby_tail(program, site)
        if their_tail and tail:
            their_skip = original.tensor(their_tail.skip, original.peek([their_tail.skip], theirs))
            skip = program.tensor(tail.skip, program.peek([tail.skip], live))
            wanted = skip_rows(their_site, their_tail, their_skip, rows.index)
            drift = _kept_part(wanted, layer, outputs) - skip_rows(site, tail, skip, rows.index)
            errors += drift * leverage(program, site, tail, live)
        yield inputs, errors, rows


def _outputs(program: Program, site: Site, inputs: Tensor, live: Live, rows: Tensor) -> Tensor:
    outputs = inputs @ site.weight_matrix(program.tensor(site.weight, live)).float().mT
    if site.bias is None:
        return outputs
    bias = site.spread_bias(program.tensor(site.bias, live).float())
    return outputs + site.output_rows(bias, rows)


def _kept_part(rows: Tensor, layer: _Layer, like: Tensor) -> Tensor:
    """The original's (groups, rows, outputs), without the groups and outputs that were cut."""
    kept = rows.transpose(0, 1)[:, layer.kept_outputs.to(rows.device)]
    return kept.unflatten(1, (len(like), like.shape[2])).transpose(0, 1).float()
