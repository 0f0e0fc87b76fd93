"""`audit` and `measure` for GGUF files, cached decoders, and targets that generate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateurs._audit.costs.timed import timing_figures
from secateurs._audit.generation import MOST_TOKENS, Comparison, read_metric
from secateurs._audit.tokenizers import token_faults
from secateurs._data.calls import Call
from secateurs._data.decoders import require_generator
from secateurs._data.devices import default_work_device
from secateurs._data.models import count_parameters, throwaway, unwrapped
from secateurs._errors import SecateursError, option, option_name
from secateurs._fit.decoder.stack import Stack
from secateurs._inputs.generation_data import reader_for, sample_note
from secateurs._inputs.passages import take
from secateurs._progress import Progress
from secateurs._report.figures import Figures, ModelFigures, merged
from secateurs._report.report import Report
from secateurs._runtimes.generation import (
    GeneratorFile,
    GeneratorRuntime,
    Scorer,
    Source,
    TokenSettings,
    decoding,
)
from secateurs._runtimes.machine import CpuLoad
from secateurs._runtimes.registry import open_generating_runtime
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import Timing, TimingPair, time_side_by_side
from secateurs._runtimes.tokenization import as_trained
from secateurs._runtimes.workload import Workload

_UNCHECKED = (
    "The original came without its tokenizer, so the candidate's read the texts for both, and "
    "could not be checked. To check it, pass tokenizer=."
)


def measure_generators(models: Sequence[Any], source: Any, target: Target) -> list[Timing]:
    source, runtime = source if isinstance(source, Mapping) else {}, _runtime_for(models, target)
    if not runtime.is_timed:
        raise SecateursError(f"Nothing is timed with {option('runtime', target.runtime)}.")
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
    device: torch.device | None,
) -> Report:
    runtime = _runtime_for(models, target)
    module = None if _is_path(models[0]) else _module(models[0])
    runtime.work_device = device or default_work_device(module)
    has_vocabulary = _is_path(models[1]) and not runtime.has_encoder(Path(models[1]))
    own = runtime.vocabulary(Path(models[1])) if has_vocabulary else None
    borrows = bool(module and own and tokenizer is None and runtime.needs_tokenizer)
    if module is None:
        tokens = runtime.vocabulary(Path(models[0]))
        tokens = replace(tokens, tokenizer=as_trained(tokenizer) or tokens.tokenizer)
    else:
        tokens = runtime.vocabulary_of(module, own.tokenizer if own and borrows else tokenizer)
    reader = reader_for(tokens, module, target)
    metric = read_metric(metric, reader.transcribes)
    if not (passages := take(rest := reader.shuffled(data, "data", seed), MOST_TOKENS)):
        raise SecateursError(f"{option_name('data')} holds no text of two tokens or more.")
    progress.say("Opening the models")
    source = passages[0].source
    original, candidate = files = [_opened(each, tokens, source, runtime) for each in models]
    generators = original.open(), candidate.open()
    comparison = Comparison(
        passages, tokens, reader.window, metric, max_drop, show_examples, reader.transcribes
    )
    scored: Scorer = generators[0]
    if module is not None:
        scored = Stack(module, passages[0], runtime.work_device)
    faults = token_faults(tokens, own, passages) if own else []
    timed = target if runtime.is_timed else None
    quality = comparison.figures(scored, generators, timed, progress, faults)
    before, after = (ModelFigures(params=x.parameters, size_mb=x.size / 1e6) for x in files)
    notes = *sample_note(passages, rest), *[_UNCHECKED] * borrows
    costs = Figures(original=before, candidate=after, notes=notes)
    if timed:
        progress.say("Timing the models in turns")
        load = CpuLoad(target)
        timing = TimingPair(*_timings(files, target, source), was_busy=load.was_high())
        costs = merged(costs, timing_figures(timing, runtime, Workload([Call((), {})])))
    return Report(merged(quality, costs))


def _runtime_for(models: Sequence[Any], target: Target) -> GeneratorRuntime:
    runtime = open_generating_runtime(target)
    for file in dict.fromkeys(map(Path, filter(_is_path, models))):
        runtime.require_runnable(file)
    return runtime


def _is_path(model: Any) -> bool:
    return isinstance(model, str | PathLike)


def _module(model: Any) -> Any:
    require_generator(model := unwrapped(model) if isinstance(model, nn.Module) else model)
    return model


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
