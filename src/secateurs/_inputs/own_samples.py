"""Texts that a language model writes itself, for a job that comes without data."""

import math
from collections.abc import Callable
from typing import Any

import torch

from secateurs._data.decoders import cache_argument
from secateurs._data.isolation import quiet
from secateurs._inputs.chats import rendered
from secateurs._progress import Progress
from secateurs._runtimes.generation import TokenSettings

# It continues these first tokens in so many ways, each up to this length, and past any end token.
Sampler = Callable[[list[int], int, int], list[list[int]]]

NOTE = (
    "No data was given, so the model's own samples stood in for it. Texts like those that it will "
    "see calibrate it better."
)
_LENGTH, _AT_ONCE = 256, 20
_MARK = "The user's words"


def own_samples(
    sample: Sampler, tokens: TokenSettings, window: int, wanted: int, progress: Progress
) -> list[list[int]]:
    """Return about `wanted` tokens. A chat model writes both sides of half of its samples."""
    tokenizer, length = tokens.tokenizer, min(_LENGTH, window)
    firsts = getattr(tokenizer, "bos_token_id", None), *tokens.end_tokens, 0
    starts = [[next(each for each in firsts if each is not None and each >= 0)]]
    if getattr(tokenizer, "chat_template", None):
        chat = rendered("a user's message", [{"role": "user", "content": _MARK}], tokenizer)
        ids = tokenizer.encode(chat.partition(_MARK)[0], add_special_tokens=False)
        starts += [ids] * (0 < len(ids) < length // 2)
    count = math.ceil(wanted / length)
    calls = len(starts) * math.ceil(count / _AT_ONCE / len(starts))
    turns = progress.over(range(calls), "Letting the model write its own texts")
    return [
        x for n in turns for x in sample(starts[n % len(starts)], math.ceil(count / calls), length)
    ]


def sample_module(model: Any, start: list[int], count: int, length: int) -> list[list[int]]:
    """Draw from the model's whole distribution, whatever its generation settings say."""
    ids, cache = torch.tensor([start] * count, device=model.device), None
    new = ids
    with quiet():
        while ids.shape[1] < length:
            outputs = model(input_ids=new, use_cache=True, **{cache_argument(model): cache})
            new = outputs.logits[:, -1].float().softmax(1).multinomial(1)
            cache = outputs[1]
            ids = torch.cat([ids, new], 1)
    return ids.tolist()
