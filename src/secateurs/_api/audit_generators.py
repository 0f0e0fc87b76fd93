"""`audit` and `measure` for GGUF files, cached decoders, and targets that generate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from secateurs._audit.costs.timed import timing_figures
from secateurs._audit.generation import MOST_TOKENS, Comparison, read_metric
from secateurs._data.calls import Call
from secateurs._data.decoders import require_generator
from secateurs._data.models import count_parameters, throwaway, unwrapped
from secateurs._errors import SecateursError, option_name
from secateurs._fit.decoder.stack import Stack
from secateurs._inputs.generation_data import reader_for, sample_note
from secateurs._inputs.passages import take
from secateurs._progress import Progress
from secateurs._report.figures import Figures, ModelFigures, merged
from secateurs._report.report import Report
from secateurs._runtimes.generation import (
    GeneratorFile,
    GeneratorRuntime,
    Source,
    TokenSettings,
    decoding,
    vocabulary_of,
)
from secateurs._runtimes.machine import CpuLoad
from secateurs._runtimes.registry import open_generating_runtime
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import Timing, TimingPair, time_side_by_side
from secateurs._runtimes.workload import Workload


def measure_generators(models: Sequence[Any], source: Any, target: Target) -> list[Timing]:
    source, runtime = source if isinstance(source, Mapping) else {}, open_generating_runtime(target)
    first = models[0]
    has_encoder = (
        runtime.has_encoder(Path(first))
        if _is_path(first)
        else _module(first).config.is_encoder_decoder
    )
    if has_encoder and not source:
        raise SecateursError(
            "An encoder-decoder is timed on an example of its encoder's inputs. Give one."
        )
    return _timings([_opened(each, None, source, runtime) for each in models], target, source)


def audit_generators(
    models: Sequence[Any],
    data: Any,
    tokenizer: Any,
    metric: Any,
    max_drop: float,
    target: Target,
    show_examples: bool,
    seed: int,
    progress: Progress,
) -> Report:
    metric, runtime = read_metric(metric), open_generating_runtime(target)
    module = None if _is_path(models[0]) else _module(models[0])
    tokens = _vocabulary(models, tokenizer, runtime)
    reader = reader_for(tokens, module, target)
    if not (passages := take(rest := reader.shuffled(data, "data", seed), MOST_TOKENS)):
        raise SecateursError(f"{option_name('data')} holds no text of two tokens or more.")
    progress.say("Opening the models")
    source = passages[0].source
    original, candidate = files = [_opened(each, tokens, source, runtime) for each in models]
    generators = original.open(), candidate.open()
    comparison = Comparison(passages, tokens, reader.window, metric, max_drop, show_examples)
    scored = generators[0] if module is None else Stack(module, passages[0])
    quality = comparison.figures(scored, generators, target, progress)
    progress.say("Timing the models in turns")
    load = CpuLoad(target)
    timing = TimingPair(*_timings(files, target, source), was_busy=load.was_high())
    before, after = (ModelFigures(params=x.parameters, size_mb=x.size / 1e6) for x in files)
    costs = Figures(original=before, candidate=after, notes=(*sample_note(passages, rest),))
    return Report(merged(quality, costs, timing_figures(timing, runtime, Workload([Call((), {})]))))


def _is_path(model: Any) -> bool:
    return isinstance(model, str | PathLike)


def _module(model: Any) -> Any:
    require_generator(model := unwrapped(model) if isinstance(model, nn.Module) else model)
    return model


def _vocabulary(models: Sequence[Any], tokenizer: Any, runtime: GeneratorRuntime) -> TokenSettings:
    """Return the original's. A module without a tokenizer borrows the one in the other's file."""
    original, candidate = models
    if _is_path(original):
        found = runtime.vocabulary(Path(original))
        return replace(found, tokenizer=tokenizer or found.tokenizer)
    found = vocabulary_of(_module(original), tokenizer)
    if tokenizer is None and _is_path(candidate) and runtime.needs_tokenizer:
        return replace(found, tokenizer=runtime.vocabulary(Path(candidate)).tokenizer)
    return found


def _opened(
    model: Any, tokens: TokenSettings | None, source: Source, runtime: GeneratorRuntime
) -> GeneratorFile:
    """A module is written in float for the runtime."""
    if _is_path(model):
        return runtime.open(Path(model), tokens)
    own = throwaway(_module(model)).eval()
    artifact = runtime.build(own, Workload([Call((), dict(source))]), tokens and tokens.tokenizer)
    return GeneratorFile(artifact.generator, artifact.size, count_parameters(own))


def _timings(files: Sequence[GeneratorFile], target: Target, source: Source) -> list[Timing]:
    return time_side_by_side([partial(decoding, each.open, target, source) for each in files])
