"""The texts and recordings for models that generate, and their quality on the test sets."""

import io
import json

import jiwer
import pandas as pd
import soundfile
import torch
from torch import Tensor

from benchmarks.store import cache_file
from benchmarks.tasks import shared_folder
from secateurs._runtimes.generation import greedy

WINDOW, TEST_WINDOWS, TEST_CHATS, QUESTIONS = 512, 6, 20, 100
_CALIBRATION_TOKENS = 8192  # of WikiText-2, and as many of chats


def _lines(name: str) -> list[dict]:
    return [*map(json.loads, (shared_folder() / f"data/{name}.jsonl").read_text().splitlines())]


def _chats(rows: list[dict], tokenizer) -> list[list[int]]:
    turns = (
        [{"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x["response"]}]
        for x in rows
    )
    return [tokenizer.apply_chat_template(each, return_dict=False)[:WINDOW] for each in turns]


def windows(split: str, tokenizer, count: int) -> list[list[int]]:
    ids = tokenizer.encode(
        (shared_folder() / f"data/wikitext2-{split}.txt").read_text(), verbose=False
    )
    return [ids[start : start + WINDOW] for start in range(0, len(ids), len(ids) // count)][:count]


def calibration(tokenizer) -> list[list[int]]:
    """The chats come from the first half of Dolly, and the test's from the second."""
    chats, total = [], 0
    for chat in _chats(_lines("dolly-chat")[:250], tokenizer):
        if (total := total + len(chat)) <= _CALIBRATION_TOKENS:
            chats.append(chat)
    return windows("valid", tokenizer, _CALIBRATION_TOKENS // WINDOW) + chats


class InTorch:
    def __init__(self, model) -> None:
        self._model = model

    def logits(self, ids: list[int], source: dict) -> Tensor:
        return self._model(torch.tensor([ids])).logits[0]


def of_generator(model_name: str, model, tokenizer, generator) -> dict:
    texts = {
        "wikitext": windows("test", tokenizer, TEST_WINDOWS),
        "dolly": _chats(_lines("dolly-chat")[-TEST_CHATS:], tokenizer),
    }
    if not (file := cache_file("generation", model_name, ".pt")).exists():
        score = InTorch(model.float()).logits
        torch.save(
            {
                name: [score(x, {}).log_softmax(1).half() for x in own]
                for name, own in texts.items()
            },
            file,
        )
    expected, figures = torch.load(file, weights_only=True, mmap=True), {}
    for name, sequences in texts.items():
        divergences = []
        for ids, old in zip(sequences, expected[name], strict=True):
            old, new = old.float().log_softmax(1), generator.logits(ids, {}).log_softmax(1)
            divergences.append((old.exp() * (old - new)).sum(1))
        figures[name] = torch.cat(divergences).mean().item()
    if isinstance(generator, InTorch):  # It has no cache, so the questions would take too long.
        return figures
    return figures | {
        "lambada": _lambada(generator, tokenizer),
        "arc_easy": _arc(generator, tokenizer),
    }


def _continued(generator, first: Tensor, ids: list[int]) -> Tensor:
    return torch.stack([first, *map(generator.step, ids[:-1])]).log_softmax(1)


def _lambada(generator, tokenizer) -> float:
    hits = 0
    for row in _lines("lambada-test")[:QUESTIONS]:
        first, target = (
            generator.start(tokenizer.encode(row["context"]), {}, 32),
            tokenizer.encode(row["target"]),
        )
        hits += _continued(generator, first, target).argmax(1).tolist() == target
    return hits / QUESTIONS


def _arc(generator, tokenizer) -> float:
    hits = 0
    for row in _lines("arc-easy-test")[:QUESTIONS]:
        prompt, scores = tokenizer.encode(f"Question: {row['question']}\nAnswer:"), []
        first = generator.start(prompt, {}, 64)
        for ids in (tokenizer.encode(f" {each}") for each in row["choices"]):
            scores.append(_continued(generator, first, ids)[range(len(ids)), ids].sum())
            generator.rewind(len(prompt))
        hits += torch.stack(scores).argmax().item() == row["answer"]
    return hits / QUESTIONS


def recordings(split: str, processor) -> list[tuple[dict[str, Tensor], str]]:
    table = pd.read_parquet(shared_folder() / f"data/librispeech-{split}.parquet")
    waves = (soundfile.read(io.BytesIO(each))[0] for each in table.audio)
    features = (
        processor(each, sampling_rate=16000, return_tensors="pt").input_features for each in waves
    )
    return [({"input_features": x}, text) for x, text in zip(features, table.text, strict=True)]


def word_errors(generator, processor) -> float:
    (tokenizer := processor.tokenizer).set_prefix_tokens("en", "transcribe", False)
    pairs = [
        (
            text,
            tokenizer.decode(
                greedy(generator, tokenizer.prefix_tokens, source, 64, [tokenizer.eos_token_id]),
                skip_special_tokens=True,
            ),
        )
        for source, text in recordings("test", processor)
    ]
    return jiwer.wer(
        *([tokenizer.normalize(each) for each in side] for side in zip(*pairs, strict=True))
    )
