"""The inputs and the errors of one layer of the cut model, on a sample of its rows.

A layer that feeds a residual sum is fitted to the error of that sum, not only to its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from secateurs._fit.moments import padded
from secateurs._fit.repair.cursor import Cursor
from secateurs._fit.repair.response import Response, response_of
from secateurs._fit.statistics import Statistics
from secateurs._graph.trace.replay import Live, Program
from secateurs._graph.trace.sites import Site
from secateurs._graph.trace.tails import Tail, tail_rows


@dataclass(frozen=True)
class RowSample:
    """The regression data of one call of a layer, on one batch."""

    inputs: Tensor  # in float32 or bfloat16
    errors: Tensor  # the target minus the layer's output
    preactivations: Tensor | None  # None if no activation follows
    weight: Tensor
    position: Tensor  # of each row in its batch, from 0 to 1

    def rows(self, chosen: Tensor) -> "RowSample":
        index, weight = padded(chosen.nonzero()[:, 0], self.weight[chosen])
        inputs, errors = (each.index_select(1, index) for each in (self.inputs, self.errors))
        preactivations = (
            None if self.preactivations is None else self.preactivations.index_select(1, index)
        )
        return RowSample(inputs, errors, preactivations, weight, self.position[index])


@dataclass(frozen=True)
class LayerSamples:
    """The source of one layer's regression data, from the cut model and the original."""

    key: str
    kept_outputs: Tensor  # a mask over (groups, outputs) of the original
    original: Statistics
    student: Cursor
    responses: dict[int, Response] = field(default_factory=dict)  # by site, as they are found

    def in_batch(self, batch: int) -> Iterator[RowSample]:
        """Yield a sample for each call of the layer in that batch."""
        program, place = (
            self.student.programs[batch],
            self.original.layers[self.key].places.get(batch),
        )
        if place is None or not (sites := program.layers.get(self.key)):
            return
        samples, live = self.original.rows[place], self.student.at(batch, sites[0].node.index)
        if live is None or len(samples) != len(sites):
            return
        for number, (site, rows) in enumerate(zip(sites, samples, strict=True)):
            if site.rows != rows.population:
                continue
            live = program.peek(filter(None, [site.input, site.bias]), live)
            inputs = site.input_rows(program.tensor(site.input, live), rows.index)
            inputs = inputs.to(torch.bfloat16 if program.bfloat16 else torch.float32)
            outputs = _outputs(program, site, inputs, live, rows.index)
            errors, preactivations = self._kept(rows.outputs) - outputs, None

            tail = program.tails.get(site)
            if tail and (tail.total or tail.activation) and (rows.skip is None) == (not tail.total):
                if number not in self.responses:
                    self.responses[number] = response_of(program, site, tail, live)
                response = self.responses[number]
                preactivations = response.shift.addcmul(response.gain, outputs)
                if rows.skip is not None:
                    skip = _skip(program, site, tail, live, rows.index)
                    errors.addcmul_(self._kept(rows.skip) - skip, response.inverse_gain)
                    preactivations += skip
                if response.activation is None or len(sites) > 1:
                    preactivations = None
            yield RowSample(
                inputs, errors, preactivations, rows.weight, rows.index / rows.population
            )

    def _kept(self, rows: Tensor) -> Tensor:
        """Select the kept groups and outputs from the original's (groups, rows, outputs)."""
        mask = self.kept_outputs.to(rows.device)
        if not mask.all():
            kept = rows.transpose(0, 1).flatten(1).index_select(1, mask.flatten().nonzero()[:, 0])
            groups = int(mask.any(1).sum())
            rows = kept.unflatten(1, (groups, kept.shape[1] // groups)).transpose(0, 1)
        return rows.float()


def product(inputs: Tensor, other: Tensor) -> Tensor:
    """Multiply in the type of a sample's inputs, and return float32."""
    return (inputs @ other.to(inputs.dtype)).float()


def _outputs(program: Program, site: Site, inputs: Tensor, live: Live, rows: Tensor) -> Tensor:
    outputs = product(inputs, site.weight_matrix(program.tensor(site.weight, live)).mT)
    if site.bias is None:
        return outputs
    bias = site.spread_bias(program.tensor(site.bias, live).float())
    return outputs + site.output_rows(bias, rows)


def _skip(program: Program, site: Site, tail: Tail, live: Live, rows: Tensor) -> Tensor:
    assert tail.skip is not None
    return tail_rows(site, tail, program.tensor(tail.skip, program.peek([tail.skip], live)), rows)
