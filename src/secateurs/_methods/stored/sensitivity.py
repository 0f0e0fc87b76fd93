"""Predicting the KL divergence that each type would add, without gradients.

Rounding with compensation leaves noise of a known size in a matrix's outputs. What that costs is
measured by adding more of such noise there, to one matrix at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from secateurs._data.decoders import Passage
from secateurs._fit.decoder.type_losses import factored, type_losses
from secateurs._fit.weight_types import WeightType
from secateurs._methods.stored.inputs import Inputs
from secateurs._progress import Progress
from secateurs._runtimes.stored import Product, StoredMatrix, StoredWeights

_SAMPLED_ROWS, _READ_ROWS, _SAMPLED_EXPERTS = 24, 2048, 3
_PROBED_PASSAGES, _PROBED_TOKENS = 2, 128
# The noise is so many times that of a usual type, to stand out from the runtime's own rounding.
_USUAL_BITS, _AMPLIFIED = 4.5, 30


@dataclass
class StoredSensitivity:
    """Divergences for each token, in plain values that a workdir can hold."""

    losses: dict[str, dict[str, float]] = field(default_factory=dict)  # by matrix and type
    # For a table that also multiplies: what a row's squared error costs as it is looked up, over
    # what it costs in the product.
    lookups: dict[str, float] = field(default_factory=dict)


def suited(matrix: StoredMatrix, types: Sequence[WeightType]) -> list[WeightType]:
    return [x for x in types if matrix.columns % x.tile == 0 and x.bits < matrix.type.bits]


def measure_sensitivity(
    weights: StoredWeights,
    inputs: Inputs,
    passages: Sequence[Passage],
    types: dict[str, list[WeightType]],
    progress: Progress,
) -> StoredSensitivity:
    found, probe = StoredSensitivity(), _Probe(weights, passages)
    for key in progress.over([*types], "Measuring each matrix's sensitivity"):
        matrix, own = weights.matrices[key], types[key]
        usual, prices = min(own, key=lambda each: abs(each.bits - _USUAL_BITS)).name, []
        found.losses[key] = dict.fromkeys((each.name for each in own), 0.0)
        uses = [False] * bool(matrix.source) + [True] * matrix.is_table
        for is_lookup in uses:
            errors = (
                _lookup_errors(weights, key, passages, own)
                if is_lookup
                else _product_errors(weights, key, inputs, own)
            )
            # Each further bit quarters the error, which a matrix with only fine types has too.
            bits = next(each.bits for each in own if each.name == usual)
            energy = max(_AMPLIFIED * errors[usual] * 4 ** (bits - _USUAL_BITS), 1e-30)
            prices.append(probe.divergence(key, is_lookup, energy) / energy)
            for name, error in errors.items():
                found.losses[key][name] += prices[-1] * error
        if len(prices) == 2:
            found.lookups[key] = prices[1] / max(prices[0] * matrix.rows, 1e-30)
    return found


def _product_errors(
    weights: StoredWeights, key: str, inputs: Inputs, types: list[WeightType]
) -> dict[str, float]:
    """Return the squared error of one row of outputs, from rounding the weights and the inputs."""
    matrix, samples = weights.matrices[key], []
    assert matrix.source
    for expert in inputs.experts(matrix.source)[:_SAMPLED_EXPERTS] or [None]:
        first, count = (0, matrix.experts) if expert is None else (expert, 1)
        rows = torch.randperm(count * matrix.rows)[:_READ_ROWS] + first * matrix.rows
        factor = factored(*inputs.gram((matrix.source, expert), matrix.columns))
        shares = torch.full((len(rows),), matrix.rows / len(rows))
        losses = type_losses(
            values := weights.read(key, rows), shares, factor, types, _SAMPLED_ROWS
        )
        gains = shares @ values.square()
        for kind in types:
            if (errors := inputs.rounding_errors(matrix.source, kind)) is not None:
                losses[kind.name] += float(gains @ errors)
        samples.append(losses)
    return {name: sum(each[name] for each in samples) / len(samples) for name in samples[0]}


def _lookup_errors(
    weights: StoredWeights, key: str, passages: Sequence[Passage], types: list[WeightType]
) -> dict[str, float]:
    matrix, ids = weights.matrices[key], torch.cat([each.ids for each in passages])
    rows = ids[torch.randperm(len(ids))[:_READ_ROWS]] % matrix.rows
    shares, factor = torch.full((len(rows),), 1 / len(rows)), torch.eye(matrix.columns)
    return type_losses(weights.read(key, rows), shares, factor, types, _SAMPLED_ROWS)


class _Probe:
    """Predicts a few short texts, with noise in one use of one matrix."""

    def __init__(self, weights: StoredWeights, passages: Sequence[Passage]) -> None:
        longest = sorted(passages, key=lambda each: -min(len(each.ids), _PROBED_TOKENS))
        self._texts = [each.ids[:_PROBED_TOKENS].tolist() for each in longest[:_PROBED_PASSAGES]]
        self._keys, self._is_lookup, self._energy = set[str](), False, 0.0
        self._model = weights.watched(self._keys, self._add_noise)
        self._expected = self._predictions()

    def divergence(self, key: str, is_lookup: bool, energy: float) -> float:
        """`energy` is the squared error of each row of the outputs."""
        self._keys.clear()
        self._keys.add(key)
        self._is_lookup, self._energy = is_lookup, energy
        change = (self._expected - self._predictions()).nan_to_num_(0)
        return max(float((self._expected.exp() * change).sum(1).mean()), 0)

    def _add_noise(self, product: Product) -> None:
        if (product.inputs is None) == self._is_lookup:
            size = (self._energy / product.outputs.shape[-1]) ** 0.5
            product.outputs.add_(torch.randn(product.outputs.shape), alpha=size)

    def _predictions(self) -> Tensor:
        return torch.cat([self._model.logits(each, {}) for each in self._texts]).log_softmax(1)
