"""What the jobs of all generators share: their options, their texts, and judging by those."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from secateurs._api.job import Options
from secateurs._audit.drop import Drop, as_drop
from secateurs._audit.findings.quality import MAX_DROP
from secateurs._audit.generation import METRICS, Comparison, read_metric, score_tokens
from secateurs._clock import in_words
from secateurs._data.decoders import Passage, token_count
from secateurs._errors import SecateursError, option
from secateurs._inputs import generation_data
from secateurs._inputs.own_samples import NOTE, Sampler, own_samples
from secateurs._inputs.passages import take
from secateurs._methods.generator.request import GeneratorMethods
from secateurs._report.figures import Figures, merged
from secateurs._runtimes.generation import (
    GeneratorArtifact,
    GeneratorRuntime,
    Scorer,
    TokenSettings,
)
from secateurs._runtimes.stored import StoredArtifact
from secateurs._runtimes.target import as_target
from secateurs._search.budget import TIME, WholeFrontier
from secateurs._search.pace import Pace, Work

_TOKENS_FOR_LOSS = 512
# The sensitivities with the timings, and the report, take as long as rounding on so many tokens.
_TOKENS_FOR_THE_SEARCH, _TOKENS_FOR_THE_REPORT = 16384, 4096

_Files = GeneratorArtifact | StoredArtifact


def generator_methods(
    options: Options, runtime: GeneratorRuntime, can_cut: bool
) -> GeneratorMethods:
    """Refuse the options that this generator cannot take."""
    budget, name = options.budget, option("runtime", runtime.target.runtime)
    if not runtime.is_timed and (TIME in budget.limited or isinstance(budget, WholeFrontier)):
        raise SecateursError(
            f"Nothing is timed with {name}. Use shrink, with a budget in size or drop."
        )
    if not can_cut and (budget.counted or options.method_names & {"prune", "vocabulary"}):
        raise SecateursError(
            "A GGUF file, or a checkpoint for vLLM, is only quantized, so its MACs, parameters and "
            "vocabulary stay. To cut those, first shrink the model in PyTorch."
        )
    if options.training.steps or options.training.criterion:
        raise SecateursError(
            "Training and the published pruning methods do not go with a target that "
            "generates. Use them in a first call without it, and then pass that result's model."
        )
    methods = GeneratorMethods(options.method_names, budget, options.uniform or not can_cut)
    for name in ("forward", "unpack", "queries", "subgroups"):
        if getattr(options, name) is not None:
            raise SecateursError(
                f"A target that generates calls the model itself, so leave out {option(name)}."
            )
    return methods


class GeneratorTexts:
    def __init__(
        self,
        tokens: TokenSettings,
        model: Any,
        sample: Sampler,
        parameters: int,
        data: Any,
        options: Options,
    ) -> None:
        """`model` is None for a file."""
        self._tokens, self._parameters, self._options = tokens, parameters, options
        self._target, most = as_target(options.target), options.max_examples
        self._reader = generation_data.reader_for(tokens, model, self._target)
        self._metric = read_metric(options.metric, self._reader.transcribes)
        options.progress.say("Sampling the texts")
        limit = generation_data.token_limit(parameters, most, options.progress.clock)
        if is_own := data is None:
            wanted = generation_data.tokens_read(limit, options.budget, options.eval_data)
            data = own_samples(sample, tokens, self._reader.window, wanted, options.progress)
        split = generation_data.split_data(
            self._reader,
            data,
            options.eval_data,
            options.budget,
            self._target,
            limit,
            most,
            options.seed,
        )
        self.split = replace(split, notes=(*[NOTE] * is_own, *split.notes))
        self.for_loss = take(iter(self.split.validation), _TOKENS_FOR_LOSS)
        self.settings = self.split.held_out, self._metric, options.show_examples

    def pace(self, each_passage: float = 0) -> Pace:
        """Estimate the time. `each_passage` is the seconds that an encoder adds for each."""
        each_token = generation_data.seconds_each_token(self._parameters)
        calibration, progress = self.split.calibration, self._options.progress
        rounding = each_token * token_count(calibration) + each_passage * len(calibration)
        report = each_token * _TOKENS_FOR_THE_REPORT + each_passage * len(self.split.held_out)
        whole = progress.clock.elapsed + each_token * _TOKENS_FOR_THE_SEARCH + rounding + report
        progress.tell(f"Estimated time: about {in_words(whole)} for a result.")
        return Pace({Work.REPAIRED: rounding, Work.REPORT: report}, progress.clock)

    def drop(self, scored: Scorer, original: _Files, candidate: _Files) -> Drop:
        """`scored` is the original too, in the form that predicts the texts most exactly."""
        passages, progress = self.split.validation, self._options.progress
        if self._metric in METRICS:
            scores = score_tokens(scored, candidate.generator(), passages, progress)
            return as_drop(self._metric, scores.compared(self._metric))
        sides = original.generator(), candidate.generator()
        score = self._comparison(passages).word_errors(sides, progress)
        return as_drop(self._metric, score.paired, at_chance=score.at_chance)

    def figures(
        self, scored: Scorer | None, original: _Files, candidate: _Files, faults: Sequence[str]
    ) -> Figures:
        """Without `scored`, the original's own file predicts the texts."""
        split, generators = self.split, (original.generator(), candidate.generator())
        settings = (
            self._target if original.runtime.is_timed else None,
            self._options.progress,
            faults,
        )
        facts = Figures(
            evaluated_on=split.origin,
            calibration_examples=len(split.calibration),
            notes=split.notes,
        )
        comparison = self._comparison(split.held_out)
        return merged(comparison.figures(scored or generators[0], generators, *settings), facts)

    def _comparison(self, passages: list[Passage]) -> Comparison:
        limit, reader = self._options.budget.max_drop, self._reader
        return Comparison(
            passages,
            self._tokens,
            reader.window,
            self._metric,
            MAX_DROP if limit is None else limit,
            self._options.show_examples,
            reader.transcribes,
        )
