"""Greedy generation with an encoder-decoder that can only be called, such as an ONNX file.

There is no KV cache, so each call checks a whole draft, as speculative decoding does. The tokens
are those of greedy decoding whatever the draft was; a good draft only saves calls.
"""

from dataclasses import replace
from itertools import takewhile

import torch

from secateurs._audit.task_metrics.interface import BatchOutputs, TaskContext
from secateurs._data.calls import Call, Predictor

DECODER_IDS, _DECODER_MASK = "decoder_input_ids", "decoder_attention_mask"
_MOST_TOKENS = 448
_SPARE_TOKENS = 16


def greedy_transcripts(
    outputs: BatchOutputs, context: TaskContext
) -> tuple[list[list[int]], list[list[int]]]:
    """Each model's generated tokens for each example.

    The special tokens that start `decoder_input_ids` are the prompt, and the rest is a draft.
    """
    call, end = outputs.batch.call, context.tokenizer.eos_token_id
    special = set(context.tokenizer.all_special_ids) - {end, context.tokenizer.pad_token_id}
    positions = getattr(context.config, "max_target_positions", None) or _MOST_TOKENS
    logits_at = [*outputs.original].index("logits") if "logits" in outputs.original else 0
    before, after = [], []
    for row, (start, *given) in enumerate(call.kwargs[DECODER_IDS].tolist()):
        prompt = [start, *takewhile(special.__contains__, given)]
        one, most = call.rows([row]), positions - len(prompt)
        draft = _until(end, given[len(prompt) - 1 :])
        old = _greedy(outputs.models[0], one, logits_at, prompt, draft, end, most)
        # A damaged model may never stop. At twice the original's length its error is plain.
        most = min(most, 2 * len(old) + _SPARE_TOKENS)
        before.append(old)
        after.append(_greedy(outputs.models[1], one, logits_at, prompt, old, end, most))
    return before, after


def _greedy(
    run: Predictor,
    call: Call,
    logits_at: int,
    prompt: list[int],
    draft: list[int],
    end: int,
    most: int,
) -> list[int]:
    while True:
        draft = draft[:most]
        logits = run(_with_decoder_ids(call, prompt + draft))[logits_at]
        predicted = logits[0, len(prompt) - 1 :].argmax(-1).tolist()
        agreed = next((n for n, token in enumerate(draft) if token != predicted[n]), len(draft))
        certain = predicted[: agreed + 1]
        if end in certain or len(certain) >= most:
            return _until(end, certain)[:most]
        draft = _until(end, predicted)


def _until(end: int, tokens: list[int]) -> list[int]:
    return tokens[: tokens.index(end)] if end in tokens else tokens


def _with_decoder_ids(call: Call, tokens: list[int]) -> Call:
    ids = call.kwargs[DECODER_IDS].new_tensor([tokens])
    changed = {DECODER_IDS: ids}
    if (mask := call.kwargs.get(_DECODER_MASK)) is not None:
        changed[_DECODER_MASK] = torch.ones_like(ids, dtype=mask.dtype)
    return replace(call, kwargs=call.kwargs | changed)
