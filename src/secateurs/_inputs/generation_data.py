"""Dividing the data of a model that generates into calibration and held-out passages."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from secateurs._audit.generation import MOST_TOKENS
from secateurs._clock import Clock
from secateurs._data.decoders import Passage, has_encoder, token_count
from secateurs._errors import SecateursError, option, option_name
from secateurs._fit.precision import rounded_products
from secateurs._inputs.passages import (
    WINDOW,
    PassageReader,
    take,
    warning_if_short,
)
from secateurs._runtimes.generation import TokenSettings
from secateurs._runtimes.target import Target
from secateurs._runtimes.turns import time_in_sequence
from secateurs._search.budget import Budget

_TOKENS_EACH_EXAMPLE = 16  # of `max_examples`
_HELD_OUT_TOKENS, _SENSITIVITY_TOKENS, _LEAST_TOKENS = 4096, 4096, 512
# Multiply-adds for each weight and calibration token, while it is rounded.
_WORK_EACH_TOKEN, _SHARE_OF_THE_TIME = 3, 0.4
_EFFICIENCY = 0.5  # of a block, against one large product


@dataclass(frozen=True)
class Split:
    calibration: list[Passage]
    for_sensitivity: int  # so many of the first predict the losses
    validation: list[Passage]
    held_out: list[Passage]
    origin: str
    notes: tuple[str, ...]


def _window(context: int | None, target: Target) -> int:
    wanted = target.prompt_tokens + (target.new_tokens or 0)
    if context and wanted > context:
        raise SecateursError(
            f"{option('prompt_tokens', target.prompt_tokens)} and "
            f"{option('new_tokens', target.new_tokens)} "
            f"are more than the model's context of {context:,} tokens. Lower them."
        )
    return min(max(WINDOW, wanted), context or wanted + WINDOW)


def reader_for(tokens: TokenSettings, model: Any, target: Target) -> PassageReader:
    """`model` is None for a file."""
    encoder_decoder = model if model is not None and has_encoder(model) else None
    return PassageReader(
        tokens.tokenizer, _window(tokens.context_length, target), tokens.size, encoder_decoder
    )


def token_limit(parameters: int, max_examples: int, clock: Clock) -> int:
    """Return how many tokens calibrate. With a time limit, as many as a timed product allows."""
    most = max(_TOKENS_EACH_EXAMPLE * max_examples, _LEAST_TOKENS)
    if not clock.is_limited:
        return most
    return max(
        min(most, int(_SHARE_OF_THE_TIME * clock.left / seconds_each_token(parameters))),
        _LEAST_TOKENS,
    )


def seconds_each_token(parameters: int) -> float:
    rows, matrix = torch.ones(256, 1024), torch.ones(1024, 1024)
    with rounded_products(math.inf):
        seconds = min(time_in_sequence([lambda: rows @ matrix])[0]) / 1e3
    return _WORK_EACH_TOKEN * parameters * seconds / (256 * 1024**2) / _EFFICIENCY


def _held_out_tokens(tokens: int) -> int:
    return min(_HELD_OUT_TOKENS, max(tokens // 4, _LEAST_TOKENS))


def tokens_read(tokens: int, budget: Budget, eval_data: Any, spare: int = 0) -> int:
    """Add the tokens that are set aside, for the search and the report, to those that calibrate."""
    return tokens + (budget.wants_fastest + (eval_data is None)) * (
        _held_out_tokens(tokens) + spare
    )


def split_data(
    reader: PassageReader,
    data: Any,
    eval_data: Any,
    budget: Budget,
    target: Target,
    tokens: int,
    most: int,
    seed: int,
) -> Split:
    held_tokens = _held_out_tokens(tokens)
    wanted = tokens_read(tokens, budget, eval_data, reader.window)
    pool = take(reader.shuffled(data, "data", seed), wanted, 2 * most + 2)
    if not pool:
        raise SecateursError(f"{option_name('data')} holds no text of two tokens or more.")
    rest, share, notes = iter(pool), len(pool) // 4, list[str]()
    validation = take(rest, held_tokens, share * budget.wants_fastest)
    if eval_data is not None:
        passages = reader.shuffled(eval_data, "eval_data", seed)
        held_out, origin = take(passages, MOST_TOKENS * held_tokens / _HELD_OUT_TOKENS), "eval_data"
        if not held_out:
            raise SecateursError(f"{option_name('eval_data')} holds no text of two tokens or more.")
        notes += sample_note(held_out, passages)
    elif held_out := take(rest, held_tokens, share):
        origin = "held_out"
        notes.append(
            f"Without {option_name('eval_data')}, these texts were set aside from data, and chose "
            "nothing."
        )
    else:
        held_out, origin = pool, "calibration"
        notes.append("data was too small to set any aside, so these texts also chose the result.")
    calibration = take(rest, tokens, most)
    if warning := warning_if_short(calibration, target.prompt_tokens + (target.new_tokens or 0)):
        warnings.warn(warning, stacklevel=7)
        notes.append(warning)
    first = take(iter(calibration), min(_SENSITIVITY_TOKENS, max(tokens // 4, _LEAST_TOKENS)))
    return Split(calibration, len(first), validation or calibration, held_out, origin, (*notes,))


def sample_note(taken: Sequence[Passage], rest: Iterator[Passage]) -> list[str]:
    note = f"The figures are from a random sample of {token_count(taken):,} of the texts' tokens."
    return [note] * (next(rest, None) is not None)
