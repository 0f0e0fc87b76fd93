"""One pass over the calibration data, which collects every layer's inputs and sensitivity."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from secateurs._data.batches import Batch
from secateurs._data.isolation import seeded
from secateurs._data.spool import Spool
from secateurs._fit.moments import TOO_WIDE, Gram, padded, with_constant
from secateurs._fit.sensitivity import Observation, observe
from secateurs._graph.trace.replay import Programs
from secateurs._graph.trace.sites import Site
from secateurs._graph.trace.tails import Tail, tail_rows

_WIDEST_FULL_GRADIENT = 2048
# All layers' Gram matrices exist at once, but are used one at a time. So wide ones wait on disk.
GRAM_BYTES = 4 * 2**20
# Ranking units needs fewer rows than refitting does.
_LEAST_INPUT_ROWS = 12288
_INPUT_ROWS_EACH_COLUMN = 4
_GRADIENT_ROWS = 6144
_MOST_NUMBERS = 1e8  # that are kept of one layer's input or output
# A layer with many rows for each example, such as the first ones of a CNN, sees only some batches.
_ENOUGH_ROWS = 200_000
_LEAST_EXAMPLES = 128
_GOLDEN_RATIO = 0.6180339887  # whose multiples spread evenly, however the data is sorted


@dataclass(frozen=True)
class OriginalRows:
    """A weighted sample of a layer's rows in one batch, with the original's outputs there."""

    index: Tensor
    weight: Tensor
    population: int  # the number of rows that the sample was drawn from
    outputs: Tensor
    skip: Tensor | None


def _gram() -> Gram:
    return Gram(most_bytes=GRAM_BYTES)


@dataclass
class LayerStatistics:
    """The Gram matrices of one layer's inputs and of the gradients at its output."""

    inputs: Gram = field(default_factory=_gram)  # with a last column of ones
    gradients: Gram = field(default_factory=_gram)  # only the diagonal for very wide layers
    weight: float = 0.0  # the total weight of the rows in `inputs`
    count: int = 0  # the number of those rows
    places: dict[int, int] = field(default_factory=dict)  # each batch's index in `Statistics.rows`


@dataclass(frozen=True)
class Statistics:
    """Every layer's statistics, and the sampled rows that the repair fits to."""

    layers: dict[str, LayerStatistics]
    rows: Spool[list[OriginalRows]]  # for one layer and batch: a sample for each call of the layer

    def state(self, key: str) -> dict[str, Any]:
        """Return all of one layer's as tensors, numbers, lists and dicts."""
        layer = self.layers[key]
        return {
            "inputs": layer.inputs.state(),
            "gradients": layer.gradients.state(),
            "weight": layer.weight,
            "count": layer.count,
            "rows": {n: [*map(vars, self.rows[place])] for n, place in layer.places.items()},
        }

    def merge(self, key: str, state: dict[str, Any]) -> None:
        """Add a layer's `state` from other batches: another process's, or an earlier run's."""
        layer = self.layers.setdefault(key, LayerStatistics())
        layer.inputs.merge(state["inputs"])
        layer.gradients.merge(state["gradients"])
        layer.weight, layer.count = layer.weight + state["weight"], layer.count + state["count"]
        for number, samples in state["rows"].items():
            layer.places[number] = len(self.rows)
            self.rows.append([OriginalRows(**each) for each in samples])
        layer.places = dict(sorted(layer.places.items()))


def collect(
    programs: Programs,
    batches: Iterable[tuple[int, Batch]],
    examples: int,
    refitted: set[str],
    seed: int = 0,
    only_to_round: bool = False,
) -> Statistics:
    """Collect the statistics of all layers, and sample rows for the `refitted` ones.

    Each batch is seeded by its number, so that processes can share the work. Rounding needs only
    the diagonal of the gradients' Gram matrices.
    """
    layers: dict[str, LayerStatistics] = defaultdict(LayerStatistics)
    spool: Spool[list[OriginalRows]] = Spool()
    for number, batch in batches:
        program = programs(batch.call)
        coverages = {
            key: coverage
            for key, sites in program.layers.items()
            if number * _GOLDEN_RATIO % 1
            < (coverage := _coverage(sites[0].rows / batch.size, examples))
        }
        with seeded(seed + number):
            observed = observe(program, batch.call, coverages) if coverages else {}
            for key, coverage in coverages.items():
                sites = program.layers[key]
                share = batch.size / examples / len(sites) / coverage
                samples = [_Sampler(site, observed.pop(site), share, coverage) for site in sites]
                for each in samples:
                    each.add_to(layers[key], only_to_round)
                if key in refitted:
                    layers[key].places[number] = len(spool)
                    spool.append([each.rows(program.tails.get(each.site)) for each in samples])
    return Statistics(dict(layers), spool)


def _coverage(rows_each: float, examples: int) -> float:
    """Return the share of the batches that a layer needs to see."""
    return min(1, max(_LEAST_EXAMPLES, _ENOUGH_ROWS / max(rows_each, 1)) / examples)


class _Sampler:
    """Importance sampling of rows by their gradient. Padding has none, and is never taken."""

    def __init__(self, site: Site, observed: Observation, share: float, coverage: float) -> None:
        self.site, self._observed, self._share, self._coverage = site, observed, share, coverage
        self._importance = site.row_energy(observed.gradient.float()).nan_to_num(0, 0).sqrt()

    def add_to(self, layer: LayerStatistics, only_diagonal: bool) -> None:
        site, observed = self.site, self._observed
        index, probability = self._draw(
            max(_LEAST_INPUT_ROWS, _INPUT_ROWS_EACH_COLUMN * site.columns)
        )
        weight = self._importance[index] / probability
        layer.weight += weight.sum().item()
        layer.count += len(index)
        layer.inputs.add(with_constant(site.input_rows(observed.input, index), weight))

        index, probability = self._draw(_GRADIENT_ROWS)
        gradients = (
            site.output_rows(observed.gradient, index).float() * probability[:, None].rsqrt()
        )
        if only_diagonal or gradients.shape[2] > _WIDEST_FULL_GRADIENT:
            gradients = torch.linalg.vector_norm(gradients, dim=1).reshape(-1, 1, 1)
        layer.gradients.add(gradients)

    def rows(self, tail: Tail | None) -> OriginalRows:
        site, observed = self.site, self._observed
        # Take many rows for each column, but fewer where rows cost much time or memory.
        wanted = max(16384, min(64 * site.columns, 1e11 / site.columns**2))
        memory_limit = _MOST_NUMBERS * site.rows / max(observed.output.numel(), 1)
        index, probability = self._draw(max(8 * site.columns, min(wanted, memory_limit)))
        index, weight = padded(index, self._importance[index] / probability)
        skip = (
            tail_rows(site, tail, observed.skip, index)
            if tail and observed.skip is not None
            else None
        )
        outputs = site.output_rows(observed.output, index)
        return OriginalRows(index, weight, site.rows, outputs, skip)

    def _draw(self, total_rows: float) -> tuple[Tensor, Tensor]:
        """Draw rows in proportion to their importance, and return them with their probabilities."""
        if self.site.columns >= TOO_WIDE:
            total_rows = min(total_rows, _MOST_NUMBERS / self.site.columns, TOO_WIDE / 3)
        wanted = self._share * total_rows
        probability = self._importance / self._importance.sum().clamp_min(1e-30)
        for _ in range(4):
            probability = (probability * (wanted / probability.sum().clamp_min(1e-6))).clamp_(max=1)
        index = (torch.rand_like(probability) < probability).nonzero()[:, 0]
        return index, probability[index] * self._coverage
