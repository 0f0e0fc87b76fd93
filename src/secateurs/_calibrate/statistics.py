"""One pass over the calibration data: what every layer sees, and how much it matters."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from secateurs._calibrate.moments import TOO_WIDE, Gram, with_constant
from secateurs._calibrate.sensitivity import Seen, observe
from secateurs._data.batches import Batch
from secateurs._data.isolation import seeded
from secateurs._data.spool import Spool
from secateurs._graph.trace.replay import Programs
from secateurs._graph.trace.sites import Site
from secateurs._graph.trace.tails import Tail, tail_rows

_WIDEST_FULL_GRADIENT = 2048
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
class Rows:
    """A weighted sample of one site's rows in one batch, and the original's values there."""

    index: Tensor
    weight: Tensor
    among: int
    outputs: Tensor
    skip: Tensor | None


@dataclass
class LayerStatistics:
    inputs: Gram = field(default_factory=Gram)  # with a last column of ones
    gradients: Gram = field(default_factory=Gram)  # for very wide layers, each output on its own
    weight: float = 0.0  # of the rows in `inputs`, all together
    count: int = 0
    places: dict[int, int] = field(default_factory=dict)  # in `Statistics.rows`, by batch


@dataclass(frozen=True)
class Statistics:
    layers: dict[str, LayerStatistics]
    rows: Spool[list[Rows]]  # of each site of a layer

    def take_in(self, key: str, other: LayerStatistics, rows: dict[int, list[Rows]]) -> None:
        """Add what other batches gave."""
        layer = self.layers.setdefault(key, LayerStatistics())
        layer.inputs.take_in(other.inputs)
        layer.gradients.take_in(other.gradients)
        layer.weight, layer.count = layer.weight + other.weight, layer.count + other.count
        for number, each in rows.items():
            layer.places[number] = len(self.rows)
            self.rows.append(each)
        layer.places = dict(sorted(layer.places.items()))


def collect(
    programs: Programs,
    batches: Iterable[tuple[int, Batch]],
    examples: int,
    refitted: set[str],
    seed: int = 0,
) -> Statistics:
    """A batch's random draws follow from its number, so that processes can share the work."""
    layers: dict[str, LayerStatistics] = defaultdict(LayerStatistics)
    spool: Spool[list[Rows]] = Spool()
    for number, batch in batches:
        program = programs(batch.call)
        parts = {
            key: part
            for key, sites in program.layers.items()
            if number * _GOLDEN_RATIO % 1 < (part := _part(sites[0].rows / batch.size, examples))
        }
        with seeded(seed + number):
            seen = observe(program, batch.call, parts) if parts else {}
            for key, part in parts.items():
                sites = program.layers[key]
                share = batch.size / examples / len(sites) / part
                samples = [_Sampler(site, seen.pop(site), share, part) for site in sites]
                for each in samples:
                    each.add_to(layers[key])
                if key in refitted:
                    layers[key].places[number] = len(spool)
                    spool.append([each.rows(program.tails.get(each.site)) for each in samples])
    return Statistics(dict(layers), spool)


def _part(rows_each: float, examples: int) -> float:
    """The share of the batches that a layer sees."""
    return min(1, max(_LEAST_EXAMPLES, _ENOUGH_ROWS / max(rows_each, 1)) / examples)


class _Sampler:
    """Takes the rows that matter more often. Padding has no gradient, and is never taken."""

    def __init__(self, site: Site, seen: Seen, share: float, part: float) -> None:
        self.site, self._seen, self._share, self._part = site, seen, share, part
        self._importance = site.row_energy(seen.gradient.float()).nan_to_num(0, 0).sqrt()

    def add_to(self, layer: LayerStatistics) -> None:
        site, seen = self.site, self._seen
        index, chance = self._draw(max(_LEAST_INPUT_ROWS, _INPUT_ROWS_EACH_COLUMN * site.columns))
        weight = self._importance[index] / chance
        layer.weight += weight.sum().item()
        layer.count += len(index)
        layer.inputs.add(with_constant(site.input_rows(seen.input, index), weight))

        index, chance = self._draw(_GRADIENT_ROWS)
        gradients = site.output_rows(seen.gradient, index).float() * chance[:, None].rsqrt()
        if gradients.shape[2] > _WIDEST_FULL_GRADIENT:
            gradients = torch.linalg.vector_norm(gradients, dim=1).view(-1, 1, 1)
        layer.gradients.add(gradients)

    def rows(self, tail: Tail | None) -> Rows:
        site, seen = self.site, self._seen
        # Many rows for each unknown, but fewer where each costs much time or room.
        wanted = max(16384, min(64 * site.columns, 1e11 / site.columns**2))
        room = _MOST_NUMBERS * site.rows / max(seen.output.numel(), 1)
        index, chance = self._draw(max(8 * site.columns, min(wanted, room)))
        skip = tail_rows(site, tail, seen.skip, index) if tail and seen.skip is not None else None
        outputs = site.output_rows(seen.output, index).float()
        return Rows(index, self._importance[index] / chance, site.rows, outputs, skip)

    def _draw(self, in_all_batches: float) -> tuple[Tensor, Tensor]:
        """Rows, and the chance that each had: in proportion to its importance, but at most 1."""
        if self.site.columns >= TOO_WIDE:
            in_all_batches = min(in_all_batches, _MOST_NUMBERS / self.site.columns, TOO_WIDE / 3)
        wanted = self._share * in_all_batches
        chance = self._importance / self._importance.sum().clamp_min(1e-30)
        for _ in range(4):
            chance = (chance * (wanted / chance.sum().clamp_min(1e-6))).clamp_(max=1)
        index = (torch.rand_like(chance) < chance).nonzero()[:, 0]
        return index, chance[index] * self._part
