"""`audit` and `measure` for GGUF files, cached decoders, and targets that generate."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from secateurs._data.decoders import end_tokens, require_generator
from secateurs._data.models import count_parameters, throwaway, unwrapped
from secateurs._errors import SecateursError, option_name, summarise
from secateurs._extras import optional
from secateurs._generation import inputs
from secateurs._generation.audit import MOST_TOKENS, read_metric
from secateurs._generation.files import Files, open_format
from secateurs._generation.passages import PassageReader, take
from secateurs._generation.report import Comparison, time_figures
from secateurs._generation.stack import Stack
from secateurs._progress import Progress
from secateurs._report.figures import Figures, ModelFigures, merged
from secateurs._report.report import Report
from secateurs._runtimes.generation import Generator, Scorer, Source, decoding, time_decoding
from secateurs._runtimes.llamacpp.session import GgufModel, open_gguf
from secateurs._runtimes.llamacpp.vocabulary import pieces_of
from secateurs._runtimes.onnxruntime.cached.graphs import ENCODER
from secateurs._runtimes.onnxruntime.cached.session import (
    GENAI_CONFIG,
    is_cached_decoder,
    open_decoder,
)
from secateurs._runtimes.target import LLAMA_CPP, Target
from secateurs._runtimes.timing import Timing, time_side_by_side

_NEW_TOKENS = 64


def _is_gguf(model: Any) -> bool:
    return isinstance(model, str | PathLike) and Path(model).suffix.lower() == ".gguf"


def generating_target(models: Iterable[Any], target: Target | None) -> Target | None:
    """Return the target on which these models generate, or None if they are only to be called."""
    files = [Path(each) for each in models if isinstance(each, str | PathLike)]
    target = target or Target()
    if any(map(_is_gguf, files)):
        return replace(target, runtime=LLAMA_CPP)
    if any(map(is_cached_decoder, files)):
        return replace(target, runtime="onnxruntime", new_tokens=target.new_tokens or _NEW_TOKENS)
    return target if target.new_tokens else None


@dataclass(frozen=True)
class _Subject:
    open: Callable[[], Generator]
    costs: ModelFigures


def _subject(
    model: Any, tokenizer: Any, pieces: Sequence[str], source: Source, target: Target
) -> _Subject:
    """A module is written in float for the target's runtime."""
    if not isinstance(model, str | PathLike):
        require_generator(model)
        own = throwaway(unwrapped(model)).eval()
        files = Files.of(open_format(own, tokenizer, source, target), own, tokenizer)
        return _Subject(
            files.open, ModelFigures(params=count_parameters(own), size_mb=files.size / 1e6)
        )
    if _is_gguf(file := Path(model)):
        costs = ModelFigures(params=GgufModel(file).parameters, size_mb=file.stat().st_size / 1e6)
        return _Subject(partial(open_gguf, file, target.threads, pieces), costs)
    if not is_cached_decoder(file):
        raise SecateursError(
            f"'{file}' is neither a .gguf file, nor a cached decoder with {GENAI_CONFIG} or "
            f"{ENCODER} beside it."
        )
    own_files = {
        file,
        *file.parent.glob(f"{file.name}[._]data"),
        *file.parent.glob(ENCODER),
        *file.parent.glob(GENAI_CONFIG),
    }
    size = sum(each.stat().st_size for each in own_files if each.is_file())
    return _Subject(partial(open_decoder, file, target.threads), ModelFigures(size_mb=size / 1e6))


def measure_generators(models: Sequence[Any], source: Any, target: Target) -> list[Timing]:
    source, first = source if isinstance(source, Mapping) else {}, models[0]
    is_file = isinstance(first, str | PathLike)
    if not source and (
        Path(first).with_name(ENCODER).is_file()
        if is_file
        else getattr(getattr(first, "config", None), "is_encoder_decoder", False)
    ):
        raise SecateursError(
            "An encoder-decoder is timed on an example of its encoder's inputs. Give one."
        )
    subjects = [_subject(each, None, (), source, target) for each in models]
    return time_side_by_side([partial(decoding, each.open, target, source) for each in subjects])


def audit_generators(
    models: Sequence[Any],
    data: Any,
    tokenizer: Any,
    metric: Any,
    max_drop: float,
    target: Target,
    seed: int,
    progress: Progress,
) -> Report:
    metric, (original, candidate) = read_metric(metric), models
    reader, ends, pieces = _reader(models, tokenizer, target)
    if not (passages := take(rest := reader.shuffled(data, "data", seed), MOST_TOKENS)):
        raise SecateursError(f"{option_name('data')} holds no text of two tokens or more.")
    source, for_files = (
        passages[0].source,
        None if isinstance(reader.tokenizer, GgufModel) else reader.tokenizer,
    )
    progress.say("Opening the models")
    for each in filter(_is_gguf, models):
        _require_same_tokens(Path(each), pieces)
    subjects = [_subject(each, for_files, pieces, source, target) for each in (original, candidate)]
    opened = [each.open() for each in subjects]
    scored: Scorer = (
        Stack(unwrapped(original), passages[0]) if isinstance(original, nn.Module) else opened[0]
    )
    comparison = Comparison(passages, reader.tokenizer, ends, reader.window, metric, max_drop)
    quality = comparison.figures(scored, opened[0], opened[1], progress)
    progress.say("Timing the models in turns")
    timing = time_decoding([each.open for each in subjects], target, source)
    costs = Figures(
        original=subjects[0].costs,
        candidate=subjects[1].costs,
        notes=(*inputs.sample_note(passages, rest),),
    )
    return Report(merged(quality, costs, time_figures(timing, opened, target, source)))


def _reader(
    models: Sequence[Any], tokenizer: Any, target: Target
) -> tuple[PassageReader, list[int], list[str]]:
    """Return how to read texts, the tokens that end an answer, and the original vocabulary."""
    original = models[0]
    if not isinstance(original, str | PathLike):
        require_generator(
            model := unwrapped(original) if isinstance(original, nn.Module) else original
        )
        files = [Path(each) for each in models if _is_gguf(each)]
        own = tokenizer or (GgufModel(files[0], only_tokenizer=True) if files else None)
        reader = inputs.reader_for(model, own, target)
        return (
            reader,
            end_tokens(model, tokenizer),
            pieces_of(tokenizer, reader.vocabulary) if tokenizer else [],
        )
    if _is_gguf(original):
        loaded = GgufModel(Path(original))
        window = inputs.window_for(loaded.context_length, target)
        return (
            PassageReader(tokenizer or loaded, window, loaded.size),
            loaded.end_tokens,
            loaded.pieces,
        )
    if not (settings := Path(original).with_name(GENAI_CONFIG)).is_file():
        raise SecateursError(
            f"The original must be a module, a .gguf file, or a decoder with {GENAI_CONFIG} beside "
            "it."
        )
    try:
        config = json.loads(settings.read_bytes())["model"]
        window, rows = inputs.window_for(config["context_length"], target), config["vocab_size"]
        ends = np.atleast_1d(config["eos_token_id"]).tolist()
    except (LookupError, TypeError, ValueError) as error:
        raise SecateursError(f"'{settings}' is damaged ({summarise(error)}).") from error
    if tokenizer is None and settings.with_name("tokenizer.json").is_file():
        tokenizer = optional("transformers").AutoTokenizer.from_pretrained(settings.parent)
    return (
        PassageReader(tokenizer, window, rows),
        ends,
        pieces_of(tokenizer, rows) if tokenizer else [],
    )


def _require_same_tokens(file: Path, pieces: Sequence[str]) -> None:
    """A file may lack some of the original's tokens. Its spare rows have names of its own."""
    own = GgufModel(file, only_tokenizer=True).pieces
    same = sum(map(str.__eq__, own, pieces)) if len(own) >= len(pieces) else len({*own} & {*pieces})
    if pieces and same < 0.9 * min(len(own), len(pieces)):
        raise SecateursError(
            f"'{file}' has another vocabulary than the original, so the two cannot be compared."
        )
