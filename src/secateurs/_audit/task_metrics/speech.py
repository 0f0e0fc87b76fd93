"""Word error rate, for CTC models and for encoder-decoders."""

import math
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._audit.metrics.paired import paired_sums
from secateurs._audit.task_metrics.generation import DECODER_IDS, greedy_transcripts
from secateurs._audit.task_metrics.interface import (
    BatchOutputs,
    MetricDefinition,
    Prediction,
    TaskContext,
    TaskScore,
)
from secateurs._audit.task_metrics.label_tensors import transcripts_in
from secateurs._data.calls import Call
from secateurs._errors import SecateursError


def _require_tokenizer(context: TaskContext) -> None:
    if context.tokenizer is None:
        raise SecateursError(
            "metric='wer' must turn the outputs into words. Pass the model's tokenizer as "
            "tokenizer=."
        )


def _read(outputs: BatchOutputs, context: TaskContext) -> list[Prediction]:
    call, labels, tokenizer = outputs.batch.call, outputs.batch.labels, context.tokenizer
    old, new = outputs.main()
    if old.ndim != (3 if old.is_floating_point() else 2):
        raise SecateursError(
            "metric='wer' needs logits of shape (utterances, steps, tokens) or generated token "
            f"ids of shape (utterances, steps), but the model returned {list(old.shape)}."
        )
    if not old.is_floating_point():
        ids = old.tolist(), new.tolist()
    elif DECODER_IDS in call.kwargs:
        ids = greedy_transcripts(outputs, context)
    elif getattr(context.config, "is_encoder_decoder", False):
        raise SecateursError(
            f"metric='wer' generates an encoder-decoder's transcripts, so each batch must be a "
            f"mapping that holds '{DECODER_IDS}'."
        )
    else:
        blank = tokenizer.pad_token_id or 0
        ids = _ctc_tokens(old, call, blank), _ctc_tokens(new, call, blank)
    before, after = ([_decoded(row, tokenizer) for row in side] for side in ids)
    references = [None] * len(before) if labels is None else _references(labels, tokenizer)
    if len(references) != len(before):
        raise SecateursError(f"{len(before)} utterances have {len(references)} transcripts.")
    return [Prediction(*each) for each in zip(references, before, after, strict=True)]


def _references(labels: Tensor, tokenizer: Any) -> list[Any]:
    if labels.ndim != 2 or labels.is_floating_point():
        raise SecateursError(
            "metric='wer' needs each label to be a text, or a row of token ids padded with -100, "
            f"but the labels are {labels.dtype} {list(labels.shape)}."
        )
    if labels.dtype == torch.uint8:
        return transcripts_in(labels)
    return [_decoded(row[row >= 0].tolist(), tokenizer) for row in labels]


def _ctc_tokens(logits: Tensor, call: Call, blank: int) -> list[list[int]]:
    """Greedy CTC decoding: merge repeats, then drop blanks. Frames of padding are left out."""
    mask = call.kwargs.get("attention_mask")
    shares = [1.0] * len(logits) if mask is None else mask.double().mean(1).tolist()
    merged = [
        row[: math.ceil(share * len(row) - 1e-9)].unique_consecutive()
        for row, share in zip(logits.argmax(2), shares, strict=True)
    ]
    return [row[row != blank].tolist() for row in merged]


def _decoded(ids: list[int], tokenizer: Any) -> str:
    # A CTC tokenizer would merge repeats again, and lose every double letter.
    options = {"group_tokens": False} if "CTC" in type(tokenizer).__name__ else {}
    return tokenizer.decode(ids, skip_special_tokens=True, **options) if ids else ""


def _normalised(text: str) -> str:
    import jiwer

    return " ".join(jiwer.RemovePunctuation()(re.sub("[-\u2013\u2014]", " ", text.lower())).split())


def _score(predictions: list[Prediction], context: TaskContext) -> TaskScore:
    import jiwer

    references = [_normalised(p.original if p.label is None else p.label) for p in predictions]
    words = np.array([float(len(each.split())) for each in references])
    if not words.any():
        source = "The original's transcripts" if predictions[0].label is None else "The labels"
        raise SecateursError(f"{source} hold no words, so the word error rate is undefined.")

    def errors(transcripts: list[str]) -> np.ndarray:
        pairs = zip(references, map(_normalised, transcripts), strict=True)
        edits = [jiwer.process_words(reference, heard) for reference, heard in pairs]
        return np.array([float(e.substitutions + e.deletions + e.insertions) for e in edits])

    before = errors([each.original for each in predictions])
    after = errors([each.candidate for each in predictions])
    paired = paired_sums(
        np.divide, [before, words], [after, words], lower_is_better=True, trials=words.sum()
    )
    return TaskScore(paired, at_chance=paired.original >= 1)


WER = MetricDefinition(
    "wer",
    "speech_recognition",
    "utterances",
    _read,
    _score,
    library="jiwer",
    require=_require_tokenizer,
)
