"""Which of the module's layers each weight of the file is, and what the data says about it.

Names do not survive the export. The shape of each output's weights does, at any scale.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from secateurs._calibrate.rounding import Grid, balanced, compensated, nearest
from secateurs._calibrate.statistics import LayerStatistics
from secateurs._data.calls import Call
from secateurs._graph.surgery.apply import plain
from secateurs._graph.surgery.factored import Factored
from secateurs._graph.trace.replay import Programs
from secateurs._runtimes.onnxruntime.quantize.graph import Weight

_SAME_SIGNATURE = 1e-3


@dataclass(frozen=True, eq=False)
class Layer:
    """Without statistics it is a table, or its model is only going to be timed."""

    key: str  # as in the model before it was factored
    weight: Weight
    macs: int = 0
    seen: LayerStatistics | None = None
    gains: Tensor | None = None  # of each output, from the norm that was merged into it

    @cached_property
    def input_energy(self) -> Tensor:
        """Each column's mean square, (groups, columns)."""
        if self.seen is None:
            return torch.ones(self.weight.rows[0], self.weight.matrix.shape[2])
        return self.seen.inputs.diagonal()[:, :-1].cpu() / self.seen.weight

    @cached_property
    def output_importance(self) -> Tensor:
        """The loss from an error of one at each output, (groups, outputs)."""
        if self.seen is None or self.gains is None:
            return torch.ones(self.weight.rows)
        squares = self.seen.gradients.diagonal().cpu().view(self.weight.rows)
        return (squares / self.gains.square()).nan_to_num(0, 0)

    def loss_from(self, change: Tensor) -> float:
        """Of independent changes to the weights."""
        by_output = change.square() @ self.input_energy[:, :, None]
        return (by_output[:, :, 0] * self.output_importance).sum().item()

    def rounded(self, grid: Grid) -> Tensor:
        matrix = self.weight.matrix
        if self.seen is None:
            return nearest(matrix, grid)
        columns_each_row = matrix.shape[2] / self.seen.count
        if columns_each_row > 2 or self.seen.inputs.rows() is not None:
            return balanced(matrix, grid, self.weight.taps)
        gram = self.seen.inputs.total()[:, :-1, :-1].cpu()
        return compensated(matrix, grid, gram, 0.01 + 0.1 * columns_each_row)

    def mean_effect(self, change: Tensor) -> Tensor:
        """Of a change of the weights, on each output."""
        assert self.seen is not None
        means = self.seen.inputs.last_column()[:, :-1].cpu() / self.seen.weight
        return (change @ means[:, :, None]).flatten()


@dataclass(frozen=True)
class _ModuleMatrix:
    """A weight of the module, as (groups, outputs, columns), reduced to what identifies it."""

    key: str
    shape: torch.Size
    macs: int
    signature: Tensor  # for each output, a number that its scale does not change
    norms: Tensor

    @staticmethod
    def of(key: str, matrix: Tensor, macs: int = 0) -> "_ModuleMatrix":
        matrix = matrix.detach().float().cpu()
        norms = torch.linalg.vector_norm(matrix, dim=2)
        signature = torch.linalg.vector_norm(matrix, 1, dim=2) / norms
        return _ModuleMatrix(key, matrix.shape, macs, signature, norms)

    def closest(self, candidates: Sequence["_ModuleMatrix"]) -> "_ModuleMatrix | None":
        """Return the candidate that is the same matrix up to each output's scale, if any."""

        def distance(other: _ModuleMatrix) -> float:
            return (other.signature / self.signature - 1).abs().nanmedian().nan_to_num(1).item()

        best = min((x for x in candidates if x.shape == self.shape), key=distance, default=None)
        return best if best and distance(best) < _SAME_SIGNATURE else None


def match_layers(
    weights: list[Weight], model: nn.Module, call: Call, statistics: dict[str, LayerStatistics]
) -> list[Layer]:
    """Pair the file's weights with the module's. A product with any other constant is left out."""
    program, matrices, rows = Programs(plain(model))(call), [], []
    for key, sites in program.layers.items():
        live = program.peek([sites[0].weight], program.trace.constants)
        matrix = sites[0].weight_matrix(program.tensor(sites[0].weight, live))
        rows.append(sum(site.rows for site in sites))
        matrices.append(_ModuleMatrix.of(key, matrix, rows[-1] * matrix.numel()))
    experts = list(_expert_matrices(model, max(rows, default=1)))
    pairs = [path for path, module in model.named_modules() if isinstance(module, Factored)]
    origins = {f"{p}.{part}.weight": f"{p}.weight" for p in pairs for part in ("first", "second")}

    layers = [Layer(each.name.removeprefix("model."), each) for each in weights if not each.nodes]
    for weight in (each for each in weights if each.nodes):
        own = _ModuleMatrix.of(weight.name, weight.matrix)
        if match := own.closest(matrices):
            key, gains = match.key, own.norms / match.norms
            seen = statistics[key] if key in statistics and statistics[key].weight else None
            layers.append(Layer(origins.get(key, key), weight, match.macs, seen, gains))
        elif match := own.closest(experts):
            layers.append(Layer(match.key, weight, match.macs))
    return layers


def _expert_matrices(model: nn.Module, rows: int) -> Iterator[_ModuleMatrix]:
    """Yield the matrices of stacked weights, both ways round. Each row is taken to use one."""
    for path, module in model.named_modules():
        for name, stack in module.named_parameters(path, recurse=False):
            if stack.ndim == 3 and not isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
                macs = rows * stack[0].numel() // len(stack)
                for matrix in (*stack, *stack.mT):
                    yield _ModuleMatrix.of(name, matrix[None], macs)
