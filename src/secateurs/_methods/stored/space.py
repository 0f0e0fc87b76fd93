"""The search space of a runtime's file: a type for each matrix."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, count

import numpy as np
import torch
from torch import Tensor

from secateurs._audit.generation import score_tokens
from secateurs._data.decoders import Passage
from secateurs._fit.rounding import compensation, with_compensation
from secateurs._fit.weight_types import Rounded, WeightType, to_nearest
from secateurs._methods.generator.decisions import kl_curve
from secateurs._methods.generator.rounding import RoundedWeights
from secateurs._methods.generator.space import types_used
from secateurs._methods.generator.type_times import (
    preferring_fast_types,
    type_times,
    weighs_time,
)
from secateurs._methods.stored.inputs import Inputs, collect_inputs
from secateurs._methods.stored.sensitivity import StoredSensitivity, measure_sensitivity
from secateurs._progress import Progress
from secateurs._report.figures import Figures
from secateurs._runtimes.protocol import Artifact
from secateurs._runtimes.stored import StoredArtifact
from secateurs._search.allocator import Config, Problem, Variable
from secateurs._search.budget import MACS, PARAMS, SIZE, TIME, Budget
from secateurs._search.polynomial import Cost, Length
from secateurs._search.space import Candidate
from secateurs._store.workdir import Workdir

_WEIGHTS_AT_ONCE = 2**25


@dataclass
class StoredSpace:
    """A matrix's options are its types from the lossiest on, and last the one that it has."""

    original: StoredArtifact
    types: dict[str, list[WeightType]]  # of each matrix that may change
    budget: Budget
    calibration: Sequence[Passage]
    validation: Sequence[Passage]
    workdir: Workdir
    progress: Progress
    device: torch.device  # for the rounding. The runtime itself computes the inputs.
    notes: list[str] = field(default_factory=list)
    can_repair: bool = True
    wants_repair: bool = True
    is_large: bool = True
    # A matrix's rounding depends on no other, so all candidates share these.
    _rounded: RoundedWeights = field(default_factory=RoundedWeights)

    def precisions(self, cost: str) -> Iterator[list[Config]]:
        return iter(())

    def problem(self, uncut: Artifact, latency_ms: float, repairs: bool) -> Problem:
        if not (repairs and self.types):
            return Problem()
        matrices, losses = self.original.weights.matrices, self._sensitivity.losses
        options = {key: [*self._options(key), matrices[key].type] for key in self.types}
        variables = [
            Variable(
                key,
                "quantize",
                kl_curve({n: losses[key].get(x.name, 0) for n, x in enumerate(own, 1)}),
            )
            for key, own in options.items()
        ]
        whole = np.array([*map(len, options.values())])

        def cost(prices: Mapping[str, list[float]], total: float) -> Cost:
            """What the file holds or does beside these matrices makes up the `total`."""
            terms = [(1.0, [Length(0, ((place, 1),))]) for place in range(len(whole))]
            rest = max(total - sum(each[-1] for each in prices.values()), 0)
            charged = {place: np.array([0, *each]) for place, each in enumerate(prices.values())}
            return Cost([*terms, (rest, [])], len(whole)).with_charges(charged)

        sizes = {
            key: [matrices[key].count * x.bits / 8 for x in own] for key, own in options.items()
        }
        costs = {SIZE: cost(sizes, uncut.size)}
        if weighs_time(self.budget, self.original.weights.parameters):
            each: dict[str, float] = self.workdir.remember("types", self._type_times, dict, dict)
            names = {key: [x.name for x in own[:-1]] for key, own in options.items()}
            stored = self.original.runtime.float_type.name
            work = {key: x.used * x.rows * x.columns for key, x in matrices.items()}
            times = {
                key: [work[key] * each[x] for x in (*own, stored)] for key, own in names.items()
            }
            costs[TIME] = cost(times, 1)
            return preferring_fast_types(Problem(variables, costs, whole), self.budget, uncut.size)
        return Problem(variables, costs, whole)

    def accepts(self, config: Config) -> bool:
        return True

    def counts(self, config: Config) -> dict[str, int]:
        weights = self.original.weights
        macs = sum(x.used * x.rows * x.columns for x in weights.matrices.values())
        return {MACS: macs, PARAMS: weights.parameters}

    def draft(self, config: Config) -> StoredArtifact:
        return self._draft(self._types_in(config))

    def finish(self, config: Config) -> Candidate:
        artifact, types = self.original, self._types_in(config)
        if types:
            for key in self.progress.over([*types], "Rounding the matrices"):
                self._round(key, types[key])
            self.progress.say("Writing the result")
            artifact = artifact.with_weights(types, lambda key: self._parts(key, types[key]))
        return Candidate(config, artifact, Figures(compression=types_used(types)))

    def refine(self, candidate: Candidate) -> Candidate:
        return candidate

    def class_loss(self, candidate: Candidate) -> None:
        return None

    def spread(self) -> float:
        return 1.0

    def loss(self, candidate: Candidate) -> float:
        models = self.original.generator(), candidate.artifact.generator()
        return 2 * score_tokens(*models, self.validation, self.progress).divergence

    @cached_property
    def _inputs(self) -> Inputs:
        types = chain(*self.types.values())
        return collect_inputs(self.original.weights, self.calibration, types, self.progress)

    @cached_property
    def _sensitivity(self) -> StoredSensitivity:
        def measure() -> StoredSensitivity:
            weights, passages = self.original.weights, self.calibration
            return measure_sensitivity(weights, self._inputs, passages, self.types, self.progress)

        return self.workdir.remember("sensitivity", measure, vars, lambda x: StoredSensitivity(**x))

    def _options(self, key: str) -> list[WeightType]:
        return sorted(self.types[key], key=lambda each: -self._sensitivity.losses[key][each.name])

    def _types_in(self, config: Config) -> dict[str, WeightType]:
        return {key: self._options(key)[config[key] - 1] for key in self.types if key in config}

    def _draft(self, types: dict[str, WeightType]) -> StoredArtifact:
        matrices = self.original.weights.matrices

        def blank(key: str) -> Iterator[Rounded]:
            matrix = matrices[key]
            one = Rounded.blank(types[key], matrix.rows, matrix.columns, [*matrices].index(key))
            return iter([one] * matrix.experts)

        return self.original.with_weights(types, blank)

    def _type_times(self) -> dict[str, float]:
        matrices = self.original.weights.matrices
        shapes = {
            key: (x.used, x.rows, x.columns) for key, x in matrices.items() if key in self.types
        }
        types = [*dict.fromkeys(kind for own in self.types.values() for kind in own)]
        runtime = self.original.runtime
        return type_times(self.original, runtime, self._draft, shapes, types, self.progress)

    def _parts(self, key: str, kind: WeightType) -> Iterator[Rounded]:
        for number in count():
            if not (part := self._rounded(f"{key}/{kind.name}/{number}")):
                return
            yield part

    def _round(self, key: str, kind: WeightType) -> None:
        def compute() -> dict[str, list[list[Tensor]]]:
            return {"parts": [each.packed() for each in self._rounded_anew(key, kind)]}

        if next(self._parts(key, kind), None) is None:
            stage = f"matrix-{[*self.types].index(key)}-{kind.name}"
            found: dict = self.workdir.remember(stage, compute, dict, dict)
            for number, packed in enumerate(found["parts"]):
                self._rounded.add(f"{key}/{kind.name}/{number}", Rounded.unpacked(kind, packed))

    def _rounded_anew(self, key: str, kind: WeightType) -> Iterator[Rounded]:
        weights, matrix = self.original.weights, self.original.weights.matrices[key]
        is_shared = not matrix.source or self._inputs.experts(matrix.source) in ([], [None])
        rows = matrix.rows * (matrix.experts if is_shared else 1)
        for expert in [None] if is_shared else range(matrix.experts):
            how, first = None, (expert or 0) * rows
            if matrix.source:
                gram, damping = self._inputs.gram((matrix.source, expert), matrix.columns)
                gram.diagonal().add_(self._sensitivity.lookups.get(key, 0))
                how = compensation(gram.to(self.device), kind.tile, damping)
            for start in range(first, first + rows, step := _WEIGHTS_AT_ONCE // matrix.columns):
                values = weights.read(key, slice(start, min(start + step, first + rows)))
                values, even = values.to(self.device), torch.ones(matrix.columns).to(self.device)
                yield (
                    with_compensation(values, kind, how) if how else to_nearest(values, kind, even)
                )
