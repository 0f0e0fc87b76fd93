"""Reading the raw examples a second time, with the candidate's own tokenizer or preprocessing."""

import json
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from secateurs._audit.own_inputs import Reread
from secateurs._audit.subjects import Subject
from secateurs._audit.task_metrics.choice import task_context
from secateurs._errors import SecateursError
from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.models import Models
from secateurs._inputs.models.code import loading_errors
from secateurs._inputs.models.preprocessing import Preprocessing, open_processor, with_options
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.tokenized import TokenizedTexts, for_model
from secateurs._store import folder


def for_candidate(data: Any, tokenizer: Any = None, candidate: Subject | None = None) -> Any:
    """Return the data as the candidate reads it, or None if that is the same or cannot be known.

    Without `candidate`, it takes the same arguments as the original.
    """
    if isinstance(data, FileDataset):
        return data.with_tokenizer(tokenizer) if tokenizer else data.for_candidate
    if not (isinstance(data, TokenizedTexts) and tokenizer):
        return None
    if candidate is None:
        return replace(data, context=replace(data.context, tokenizer=tokenizer))
    config = task_context(candidate.module, None, None, {}).config
    context = replace(data.context, tokenizer=tokenizer, config=config or data.context.config)
    return for_model(data.texts, data.labels, candidate.module, candidate.forward, context)


def rereader(data: Any, own: Any) -> Reread | None:
    return None if own is None else lambda index: (data.example(index), own.example(index))


def own_preprocessing(
    models: Models, candidate: str, options: ReadOptions
) -> tuple[Preprocessing, Preprocessing]:
    """Return the original's and the candidate's. A model that brings none gets the other's."""
    shared, (first, second) = models.preprocessing, models.own
    if first.processor is not None or (first.image and not options.weights):
        # A result also records the options that it was made with, which hold for its original.
        longest = min(filter(None, (first.max_length, shared.max_length)), default=None)
        own = {name: getattr(first, name) for name in ("processor", "image", "token_inputs")}
        original = with_options(replace(shared, **own, max_length=longest), options)
    elif shared.takes_text and _has_cut_vocabulary(candidate):
        raise SecateursError(
            "The candidate's tokenizer has lost tokens, so the original cannot read with it. Name "
            "the original's with --tokenizer."
        )
    else:
        original = shared
    if second.processor is not None or second.image:
        return original, with_options(second, options)
    tokenizer = saved_tokenizer(candidate) if original.takes_text else None
    return original, replace(original, processor=tokenizer or original.processor)


def _folder_of(model: str | PathLike[str]) -> Path:
    return path.parent if (path := Path(model)).is_file() else path


def _has_cut_vocabulary(model: str) -> bool:
    with suppress(OSError, LookupError, TypeError, ValueError):
        report = json.loads((_folder_of(model) / folder.REPORT).read_bytes())
        return "vocabulary" in report["compression"]["methods"]
    return False


def saved_tokenizer(model: Any) -> Any:
    """Return the tokenizer that was saved with a result, if `model` is its folder or its file."""
    if not isinstance(model, str | PathLike) or not folder.is_result(result := _folder_of(model)):
        return None
    if not (result / folder.PROCESSOR / "tokenizer_config.json").is_file():
        return None
    with loading_errors(str(result / folder.PROCESSOR)):
        return open_processor(result / folder.PROCESSOR, takes_text=True)
