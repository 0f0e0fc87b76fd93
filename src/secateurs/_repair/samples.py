"""What one layer of the cut model sees and lacks, on a sample of its rows.

A layer answers for the error of the residual sum that it feeds, not only for its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from secateurs._calibrate.statistics import Statistics
from secateurs._graph.trace.replay import Live, Program
from secateurs._graph.trace.sites import Site
from secateurs._graph.trace.tails import Tail, tail_rows
from secateurs._repair.cursor import Cursor
from secateurs._repair.response import Response, response_of


@dataclass(frozen=True)
class RowSample:
    inputs: Tensor
    errors: Tensor  # what the layer's output lacks
    levels: Tensor | None  # what its activation is given, if one follows
    weight: Tensor
    place: Tensor  # of each row in its batch, from 0 to 1

    def rows(self, chosen: Tensor) -> "RowSample":
        index = chosen.nonzero()[:, 0]
        inputs, errors = (each.index_select(1, index) for each in (self.inputs, self.errors))
        levels = None if self.levels is None else self.levels.index_select(1, index)
        return RowSample(inputs, errors, levels, self.weight[index], self.place[index])


@dataclass(frozen=True)
class LayerSamples:
    key: str
    kept_outputs: Tensor  # a mask over (groups, outputs) of the original
    original: Statistics
    student: Cursor
    responses: dict[int, Response] = field(default_factory=dict)  # by site, as they are found

    def in_batch(self, batch: int) -> Iterator[RowSample]:
        """One piece for each site of the layer."""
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
            if site.rows != rows.among:
                continue
            live = program.peek(filter(None, [site.input, site.bias]), live)
            inputs = site.input_rows(program.tensor(site.input, live), rows.index).float()
            outputs = _outputs(program, site, inputs, live, rows.index)
            errors, levels = self._kept(rows.outputs) - outputs, None

            tail = program.tails.get(site)
            if tail and (tail.total or tail.activation) and (rows.skip is None) == (not tail.total):
                if number not in self.responses:
                    self.responses[number] = response_of(program, site, tail, live)
                response = self.responses[number]
                levels = response.shift.addcmul(response.gain, outputs)
                if rows.skip is not None:
                    skip = _skip(program, site, tail, live, rows.index)
                    errors.addcmul_(self._kept(rows.skip) - skip, response.leverage)
                    levels += skip
                if response.activation is None or len(sites) > 1:
                    levels = None
            yield RowSample(inputs, errors, levels, rows.weight, rows.index / rows.among)

    def _kept(self, rows: Tensor) -> Tensor:
        """The original's (groups, rows, outputs), without the groups and outputs that were cut."""
        mask = self.kept_outputs.to(rows.device)
        if not mask.all():
            kept = rows.transpose(0, 1).flatten(1).index_select(1, mask.flatten().nonzero()[:, 0])
            groups = int(mask.any(1).sum())
            rows = kept.unflatten(1, (groups, kept.shape[1] // groups)).transpose(0, 1)
        return rows


def _outputs(program: Program, site: Site, inputs: Tensor, live: Live, rows: Tensor) -> Tensor:
    outputs = inputs @ site.weight_matrix(program.tensor(site.weight, live)).float().mT
    if site.bias is None:
        return outputs
    bias = site.spread_bias(program.tensor(site.bias, live).float())
    return outputs + site.output_rows(bias, rows)


def _skip(program: Program, site: Site, tail: Tail, live: Live, rows: Tensor) -> Tensor:
    assert tail.skip is not None
    return tail_rows(site, tail, program.tensor(tail.skip, program.peek([tail.skip], live)), rows)
