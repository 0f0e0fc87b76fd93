"""The search space of a generator: the types of its matrices and its cuts, made block by block."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import nn

from secateurs._audit.generation import score_tokens
from secateurs._data.decoders import Passage, matrix_of, weight_keys
from secateurs._data.models import count_parameters
from secateurs._fit.decoder.experts import stacked_experts
from secateurs._fit.decoder.sensitivity import Sensitivity
from secateurs._fit.decoder.stack import Stack
from secateurs._fit.weight_types import Remainder, Rounded, WeightType
from secateurs._graph.surgery.plan import Plan
from secateurs._methods.generator.cutting import cut_model, with_vectors
from secateurs._methods.generator.decisions import Allowed, Decisions, DecoderEdit, per_token_keys
from secateurs._methods.generator.rounding import RoundedWeights
from secateurs._methods.generator.type_times import (
    preferring_fast_types,
    type_times,
    weighs_time,
)
from secateurs._methods.vocabulary.pieces import edited_tokenizer
from secateurs._progress import Progress
from secateurs._report.figures import Compression, Figures
from secateurs._runtimes.generation import GeneratorArtifact, Weights
from secateurs._runtimes.protocol import Artifact
from secateurs._search.allocator import Config, Problem
from secateurs._search.budget import MACS, PARAMS, Budget
from secateurs._search.space import Candidate
from secateurs._store.workdir import Workdir


@dataclass
class GeneratorSpace:
    """Every change needs the sensitivities and a pass of rounding, so all count as repairs."""

    original: GeneratorArtifact
    stack: Stack
    budget: Budget
    predict: Callable[[], tuple[Sensitivity, Allowed]]
    round: Callable[[Sensitivity, DecoderEdit], RoundedWeights]
    validation: Sequence[Passage]
    workdir: Workdir
    progress: Progress
    notes: list[str] = field(default_factory=list)
    plans: dict[Candidate, Plan] = field(default_factory=dict)
    can_repair: bool = True
    wants_repair: bool = True
    is_large: bool = True

    @cached_property
    def _predicted(self) -> tuple[Sensitivity, Allowed]:
        return self.predict()

    @cached_property
    def _decisions(self) -> Decisions:
        return Decisions(self.stack, *self._predicted)

    def precisions(self, cost: str) -> Iterator[list[Config]]:
        return iter(())

    def problem(self, uncut: Artifact, latency_ms: float, repairs: bool) -> Problem:
        if not repairs:
            return Problem()
        decisions, times = self._decisions, dict[str, float]()
        runtime, parameters = self.original.runtime, count_parameters(uncut.model)
        if not runtime.is_timed:
            times = {each.name: each.bits for each in (*runtime.types, runtime.float_type)}
        elif weighs_time(self.budget, parameters):
            times = self.workdir.remember("types", self._type_times, dict, dict)
        problem = decisions.problem(times, uncut.size, parameters)
        is_timed = runtime.is_timed and times
        return preferring_fast_types(problem, self.budget, uncut.size) if is_timed else problem

    def accepts(self, config: Config) -> bool:
        return True

    def edit(self, config: Config) -> DecoderEdit:
        return self._decisions.edit(config) if config else DecoderEdit()

    def counts(self, config: Config) -> dict[str, int]:
        model, per_token = self._cut(self.edit(config), {})[0], per_token_keys(self.stack)
        macs = sum(
            matrix_of(x).numel() for x, key in weight_keys(model).items() if key in per_token
        )
        for experts in stacked_experts(model).values() if self.stack.experts else ():
            used = experts.config.num_experts_per_tok
            macs += used * sum(each[0].numel() for each in experts.parameters())
        return {MACS: macs, PARAMS: count_parameters(model)}

    def draft(self, config: Config) -> GeneratorArtifact:
        return self._draft(self.edit(config))

    def finish(self, config: Config) -> Candidate:
        edit, artifact = self.edit(config), self.original
        weights = self.round(self._predicted[0], edit) if config else RoundedWeights()
        model, plan = self._cut(edit, weights.refitted)
        if config:
            self.progress.say("Writing the result")
            equalized = with_vectors(model, weights.vectors)
            artifact = replace(self._written(equalized, edit, weights), model=model)
        candidate = Candidate(config, artifact, Figures(compression=self._compression(edit)))
        self.plans[candidate] = plan
        return candidate

    def refine(self, candidate: Candidate) -> Candidate:
        return candidate

    def class_loss(self, candidate: Candidate) -> None:
        return None

    def spread(self) -> float:
        return 1.0

    def loss(self, candidate: Candidate) -> float:
        generator = candidate.artifact.generator()
        return 2 * score_tokens(self.stack, generator, self.validation, self.progress).divergence

    def _cut(self, edit: DecoderEdit, refitted: Mapping) -> tuple[nn.Module, Plan]:
        orders = self._predicted[0].orders if edit.widths else {}
        return cut_model(self.original.model, self.stack, orders, edit, refitted)

    def _written(self, model: nn.Module, edit: DecoderEdit, weights: Weights) -> GeneratorArtifact:
        tokenizer = self.original.tokens.tokenizer
        if edit.tokens and self.original.runtime.renumbers_tokens:
            tokenizer = edited_tokenizer(tokenizer, edit.tokens.ids, renumbered=True)
        return self.original.with_weights(model, weights, tokenizer)

    def _draft(self, edit: DecoderEdit) -> GeneratorArtifact:
        model = self._cut(edit, {})[0]
        layers = *self.stack.keys.items(), *weight_keys(model).items()
        shapes = {key: matrix_of(module).shape for module, key in layers}
        seeds = {key: n for n, key in enumerate(shapes)}

        def blank(key: str) -> Rounded | None:
            kind, (rows, columns) = edit.types.get(key), shapes[key]
            if kind is None:
                return None
            matrix = Rounded.blank(kind, rows, columns, seeds[key])
            if key in self._predicted[0].table_uses and (count := kind.remainder_rows(rows)):
                return replace(
                    matrix, remainder=Remainder(torch.arange(count), matrix.rows(slice(count)))
                )
            return matrix

        return self._written(model, edit, blank)

    def _type_times(self) -> dict[str, float]:
        per_token, allowed = per_token_keys(self.stack), self._predicted[1]
        shapes = {key: matrix_of(x).shape for x, key in self.stack.keys.items() if key in per_token}
        return type_times(
            self.original,
            self.original.runtime,
            lambda types: self._draft(DecoderEdit(types)),
            shapes,
            allowed.types,
            self.progress,
        )

    def _compression(self, edit: DecoderEdit) -> Compression:
        methods = ["prune"] * bool(edit.widths or edit.removed) + ["vocabulary"] * bool(edit.tokens)
        changes = []
        if edit.widths:
            ends = sorted({min(edit.widths.values()), max(edit.widths.values())})
            widths = " to ".join(f"{each:,}" for each in ends)
            changes.append(f"{len(edit.widths)} feed-forward layers keep {widths} units.")
        if edit.removed:
            changes.append(f"{len(edit.removed)} of {len(self.stack.blocks)} blocks are removed.")
        if edit.tokens:
            rows = len(matrix_of(self.stack.table))
            changes.append(f"The vocabulary keeps {len(edit.tokens.ids):,} of {rows:,} tokens.")
        used = types_used(edit.types)
        return replace(used, methods=(*methods, *used.methods), changes=(*changes,) or None)


def types_used(types: Mapping[str, WeightType]) -> Compression:
    if not types:
        return Compression()
    least = min(types.values(), key=lambda each: each.bits)
    method = least.with_activations or ("int4" if least.bits < 8 else "int8")
    names = {key: kind.name for key, kind in sorted(types.items())}
    return Compression((method,), quantization="block-wise", weight_types=names)
