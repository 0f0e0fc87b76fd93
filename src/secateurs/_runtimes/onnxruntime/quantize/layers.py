"""Matching the file's weights to the module's layers, and so to their calibration statistics.

Names do not survive the export, and folding a norm rescales each output. So weights are matched
by the ratio of each output's L1 and L2 norms, which no scale changes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._data.devices import CPU, on_device
from secateurs._fit.moments import column_scales, damping_for
from secateurs._fit.rounding import compensation, with_balanced_errors, with_compensation
from secateurs._fit.statistics import LayerStatistics
from secateurs._fit.weight_types import Rounded, WeightType, to_nearest
from secateurs._graph.surgery.apply import plain
from secateurs._graph.surgery.factored import Factored
from secateurs._graph.trace.replay import Programs
from secateurs._runtimes.onnxruntime.quantize.weights import Weight

_SAME_SIGNATURE = 1e-3


@dataclass(frozen=True, eq=False)
class FileLayer:
    """A weight in the file. Tables, stacked experts and models only timed have no statistics."""

    key: str  # as in the model before it was factored
    weight: Weight
    macs: int = 0
    statistics: LayerStatistics | None = None
    gains: Tensor | None = None  # each output's scale, from the norm that was folded into the layer
    input_scales: Tensor | None = None  # by which the file divides the inputs of `statistics`

    @cached_property
    def input_energy(self) -> Tensor:
        """Return the mean square of each input, as (groups, columns)."""
        if self.statistics is None:
            return torch.ones(self.weight.rows[0], self.weight.matrix.shape[2])
        squares = self.statistics.inputs.diagonal()[:, :-1].cpu()
        return squares / self.statistics.weight / self._scales.square()

    @property
    def _scales(self) -> Tensor:
        return torch.ones(1) if self.input_scales is None else self.input_scales

    @cached_property
    def output_importance(self) -> Tensor:
        """Return the loss from an error of one at each output, as (groups, outputs)."""
        if self.statistics is None or self.gains is None:
            return torch.ones(self.weight.rows)
        squares = self.statistics.gradients.diagonal().cpu().view(self.weight.rows)
        return (squares / self.gains.square()).nan_to_num(0, 0)

    def with_rows(self, rows: Tensor) -> "FileLayer":
        """Return a table that holds only these rows of this one."""
        return FileLayer(self.key, replace(self.weight, values=rows, rows=(1, len(rows))))

    def loss_from(self, change: Tensor) -> float:
        """Predict the loss from a change of the weights, with its entries taken as independent."""
        by_output = change.square() @ self.input_energy[:, :, None]
        return (by_output[:, :, 0] * self.output_importance).sum().item()

    @property
    def _input_importance(self) -> Tensor:
        """An input that is zero on the examples may not be on others, so it counts a little."""
        return column_scales(self.input_energy).square()

    def nearest(self, kind: WeightType) -> Rounded:
        return to_nearest(self.weight.matrix, kind, self._input_importance)

    def rounded(self, kind: WeightType) -> Rounded:
        """Round the weight in the best way that the statistics allow."""
        if self.statistics is None:
            return self.nearest(kind)
        matrix, count = self.weight.matrix, self.statistics.count
        if matrix.shape[2] > 2 * count or self.statistics.inputs.rows() is not None:
            taps = self.weight.kernel_size
            return with_balanced_errors(matrix, kind, self._input_importance, taps)
        gram = self.statistics.inputs.total()[:, :-1, :-1]
        gram = gram.div_((scales := self._scales.to(gram))[..., None, :]).div_(scales[..., None])
        how = compensation(gram, kind.tile, damping_for(matrix.shape[2], count))
        found = with_compensation(matrix.to(gram), kind, how)
        return Rounded(kind, *on_device((found.codes, found.scales), CPU))

    def mean_effect(self, change: Tensor) -> Tensor:
        """Return the mean change of each output that a change of the weights causes."""
        assert self.statistics is not None
        means = self.statistics.inputs.last_column()[:, :-1].cpu() / self.statistics.weight
        return (change @ (means / self._scales)[:, :, None]).flatten()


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
) -> list[FileLayer]:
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

    # An export names a table as the module does, and a user's file as its node's module records.
    keys = {
        name: key
        for path, module in model.named_modules()
        for name in getattr(module, "onnx_names", ())
        for key, _ in module.named_parameters(path)
    }
    tables = (each for each in weights if not each.nodes)
    layers = [FileLayer(keys.get(x.name, x.name.removeprefix("model.")), x) for x in tables]
    for weight in (each for each in weights if each.nodes):
        own = _ModuleMatrix.of(weight.name, weight.matrix)
        if match := own.closest(matrices):
            key, gains = match.key, own.norms / match.norms
            found = statistics[key] if key in statistics and statistics[key].weight else None
            layers.append(FileLayer(origins.get(key, key), weight, match.macs, found, gains))
        elif match := own.closest(experts):
            layers.append(FileLayer(match.key, weight, match.macs))
        elif keys:  # In a user's file it is a weight that nodes compute, as by a cast.
            layers.append(FileLayer(weight.name, weight, weight.values.numel()))
    return layers


def _expert_matrices(model: nn.Module, rows: int) -> Iterator[_ModuleMatrix]:
    """Yield the matrices of stacked weights, both ways round. Each row is taken to use one."""
    for path, module in model.named_modules():
        for name, stack in module.named_parameters(path, recurse=False):
            if stack.ndim == 3 and not isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
                macs = rows * stack[0].numel() // len(stack)
                for matrix in (*stack, *stack.mT):
                    yield _ModuleMatrix.of(name, matrix[None], macs)
