"""One pass over the calibration data: what every layer sees, and how much it matters."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from secateurs._data.batches import Batch
from secateurs._scores.moments import Gram, with_constant
from secateurs._scores.sensitivity import inputs_and_gradients
from secateurs._structure.replay import Program, Programs
from secateurs._structure.sites import Site

_WIDEST_FULL_GRADIENT = 2048


@dataclass(frozen=True)
class Rows:
    """A weighted sample of one site's rows in one batch."""

    index: Tensor
    weight: Tensor
    among: int


@dataclass
class LayerStatistics:
    inputs: Gram = field(default_factory=Gram)  # with a last column of ones
    gradients: Gram = field(default_factory=Gram)  # for very wide layers, each output on its own
    weight: float = 0.0
    rows: dict[tuple[int, int], Rows] = field(default_factory=dict)  # by batch and site

    @property
    def count(self) -> int:
        return sum(len(rows.index) for rows in self.rows.values())


@dataclass(frozen=True)
class Statistics:
    layers: dict[str, LayerStatistics]
    programs: list[Program]  # by batch


def collect(programs: Programs, batches: Iterable[Batch], examples: int) -> Statistics:
    layers: dict[str, LayerStatistics] = defaultdict(LayerStatistics)
    used = []
    for number, batch in enumerate(batches):
        used.append(program := programs(batch.call))
        seen = inputs_and_gradients(program, batch.call)
        for key, sites in program.layers.items():
            for position, site in enumerate(sites):
                share = batch.size / examples / len(sites)
                rows = _add(layers[key], site, *seen.pop(site), share)
                layers[key].rows[number, position] = rows
    return Statistics(dict(layers), used)


def _add(layer: LayerStatistics, site: Site, x: Tensor, gradient: Tensor, share: float) -> Rows:
    """Sample the rows that matter more often. Padding has no gradient, and is never taken."""
    energy = site.row_energy(gradient.float())
    importance = energy.nan_to_num(0, 0).sqrt()
    chance = _chances(importance, share * _rows_wanted(site.columns))
    index = (torch.rand_like(chance) < chance).nonzero()[:, 0]
    rows = Rows(index, importance[index] / chance[index], len(energy))
    layer.weight += rows.weight.sum().item()
    layer.inputs.add(with_constant(site.input_rows(x, index), rows.weight))
    gradients = site.output_rows(gradient, index).float() * chance[index, None].rsqrt()
    if gradients.shape[2] > _WIDEST_FULL_GRADIENT:
        gradients = torch.linalg.vector_norm(gradients, dim=1).view(-1, 1, 1)
    layer.gradients.add(gradients)
    return rows


def _chances(importance: Tensor, wanted: float) -> Tensor:
    """In proportion to importance, but at most 1, and adding up to about `wanted`."""
    chance = importance / importance.sum().clamp_min(1e-30)
    for _ in range(4):
        chance = (chance * (wanted / chance.sum().clamp_min(1e-6))).clamp_(max=1)
    return chance


def _rows_wanted(columns: int) -> float:
    """Many for each unknown, but fewer where each costs much."""
    return max(16384, 8 * columns, min(64 * columns, 1e11 / columns**2))
