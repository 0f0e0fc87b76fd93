"""The user's texts, chats, token ids or recordings as the sequences that a decoder reads."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._data.decoders import Passage, to_float32
from secateurs._data.sampling import MOST_EXAMPLES_READ
from secateurs._errors import SecateursError, option, option_name
from secateurs._inputs.chats import Messages, as_conversation, rendered
from secateurs._inputs.decoder_inputs import own_transcripts
from secateurs._inputs.files.header import TEXTS
from secateurs._inputs.files.table import name_key

WINDOW = 512  # tokens, unless the target's sequence is longer or the model's context shorter
_PROMPT_TOKENS = 32  # of a text that is no chat
_MOST_NEW_TOKENS = 128  # that an encoder-decoder generates for an example without a target
_LONGEST_TEXT = 2_000_000  # characters. A tokenizer takes over 100 bytes for each.
_TOO_SHORT = 3  # times shorter than the target's sequence


@dataclass(frozen=True)
class PassageReader:
    tokenizer: Any
    window: int
    vocabulary: int
    encoder_decoder: Any = None  # the model, if it has an encoder

    @property
    def transcribes(self) -> bool:
        name = getattr(self.encoder_decoder, "main_input_name", "input_ids")
        return name != "input_ids" and self.tokenizer is not None

    def shuffled(self, data: Any, name: str, seed: int) -> Iterator[Passage]:
        """Yield the passages in a random order. Texts are tokenized only when their turn comes."""
        if isinstance(data, str | bytes) or not (
            isinstance(data, Iterable) or hasattr(data, "__getitem__")
        ):
            raise SecateursError(
                f"{option_name(name)} must hold examples, but is a {type(data).__name__}."
            )
        if self.transcribes and _has_transcripts(data):
            data = [data] if isinstance(data[0], Mapping) else [*zip(*data, strict=False)]
        elif isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str | Mapping):
            data = data[0]  # The labels are the next tokens in any case.
        if isinstance(data, Mapping):
            data = [data]
        if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
            data = [*islice(data, MOST_EXAMPLES_READ)]
        random, later = np.random.default_rng(seed), list[list[Passage]]()
        for number in random.permutation(len(data)).tolist():
            own = [
                x for x in self._read(f"Example {number} of {name}", data[number]) if len(x.ids) > 1
            ]
            own = [own[n] for n in random.permutation(len(own))]
            yield from own[:1]
            later.append(own[1:])
        # One long text must not crowd out all the others.
        for depth in range(max(map(len, later), default=0)):
            yield from (each[depth] for each in later if len(each) > depth)

    def _read(self, location: str, example: Any) -> Iterator[Passage]:
        if not self.encoder_decoder and (messages := as_conversation(location, example)):
            yield self._chat(location, messages)
        elif self.transcribes and _has_transcripts(example):
            yield from self._with_source(location, *example)
        elif isinstance(example, str):
            yield from self._text(location, example)
        elif (text := _text_in(example)) is not None:
            yield from self._text(location, text)
        elif isinstance(example, list | tuple) and example and not isinstance(example[0], int):
            has_texts = all(isinstance(each, str) for each in example)
            for each in example if has_texts and isinstance(example, list) else example[:1]:
                yield from self._read(location, each)
        elif self.encoder_decoder:
            yield from self._with_source(location, example)
        else:
            inputs = example if isinstance(example, Mapping) else {"input_ids": example}
            for row in _rows(location, inputs, "input_ids"):
                yield from self._windows(location, row["input_ids"].tolist())

    def _require_tokenizer(self) -> None:
        if self.tokenizer is None:
            raise SecateursError(
                f"Texts need the model's tokenizer. Pass it as {option('tokenizer')}."
            )

    def _encoded(self, text: str, **options: Any) -> list[int]:
        self._require_tokenizer()
        return self.tokenizer.encode(text[:_LONGEST_TEXT], verbose=False, **options)

    def _text(self, location: str, text: str) -> Iterator[Passage]:
        ids = self._encoded(text)
        if self.encoder_decoder:
            return self._with_source(location, {"input_ids": ids[: self.window]})
        starts = (
            ids[:1] if ids[:1] != self._encoded(text[:64], add_special_tokens=False)[:1] else []
        )
        return self._windows(location, ids[len(starts) :], starts)

    def _chat(self, location: str, messages: Messages) -> Passage:
        self._require_tokenizer()
        is_answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
        # A template writes its own special tokens.
        options = {"add_special_tokens": not self.tokenizer.chat_template}
        whole, prompt = (
            self._encoded(rendered(location, turns, self.tokenizer, as_prompt), **options)
            for turns, as_prompt in (
                (messages, not is_answered),
                (messages[: len(messages) - is_answered], True),
            )
        )
        return self._passage(location, whole[: self.window], len(prompt))

    def _windows(
        self, location: str, ids: list[int], starts: Sequence[int] = ()
    ) -> Iterator[Passage]:
        for first in range(0, len(ids), step := self.window - len(starts)):
            window = [*starts, *ids[first : first + step]]
            yield self._passage(location, window, min(_PROMPT_TOKENS, (len(window) + 1) // 2))

    def _with_source(self, location: str, example: Any, texts: Any = ()) -> Iterator[Passage]:
        """Without the decoder's ids, the original's own greedy output stands for them."""
        model = self.encoder_decoder
        name, special = model.main_input_name, getattr(self.tokenizer, "all_special_ids", ())
        transcripts = iter([texts] if isinstance(texts, str) else texts)
        for row in _rows(
            location, example if isinstance(example, Mapping) else {name: example}, name
        ):
            source = {name: to_float32(row[name])[None]}
            if (target := row.get("decoder_input_ids")) is None:
                given = {
                    name: source[name].to(
                        model.device, model.dtype if name != "input_ids" else None
                    )
                }
                target = own_transcripts(
                    model, given, max_new_tokens=min(_MOST_NEW_TOKENS, self.window // 2)
                )[0]
            ids = target.tolist()[: self.window]
            prompt = next(
                (n for n, token in enumerate(ids) if n and token not in special), len(ids)
            )
            yield Passage(
                self._passage(location, ids, prompt).ids, prompt, source, next(transcripts, None)
            )

    def _passage(self, location: str, ids: list[int], prompt: int) -> Passage:
        if not all(isinstance(each, int) and 0 <= each < self.vocabulary for each in ids):
            raise SecateursError(
                f"{location} has a token that is not one of the model's {self.vocabulary:,}. Use "
                "the model's own tokenizer."
            )
        return Passage(torch.tensor(ids, dtype=torch.long), min(prompt, len(ids)))


def _has_transcripts(pair: Any) -> bool:
    """Whether these are inputs, and then their text or their texts."""
    if not (isinstance(pair, list | tuple) and len(pair) == 2):
        return False
    texts = pair[1] if isinstance(pair[1], list | tuple) else [pair[1]]
    return all(isinstance(each, str) for each in texts)


def _text_in(example: Any) -> str | None:
    """Return the text of a row, unless the row also has tensors for the model."""
    if not isinstance(example, Mapping) or any(str(x).startswith("input_") for x in example):
        return None
    texts = (cell for name, cell in example.items() if name_key(str(name)) in TEXTS)
    return next((each for each in texts if isinstance(each, str)), None)


def _rows(location: str, inputs: Mapping[str, Any], name: str) -> Iterator[dict[str, Tensor]]:
    """Divide a batch, or one example without a batch axis, into examples without padding."""
    names = name, "attention_mask", "decoder_input_ids"
    try:
        given = {
            key: torch.as_tensor(inputs[key]).cpu() for key in names if key in inputs or key == name
        }
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise SecateursError(
            f"{location} is not a text, a list of messages, a mapping with 'messages' or with a "
            f"prompt and an answer, or the model's '{name}'."
        ) from error
    if given[name].ndim == (2 if name == "input_features" else 1):
        given = {key: each[None] for key, each in given.items()}
    for tensors in zip(*given.values(), strict=True):
        row = dict(zip(given, tensors, strict=True))
        if name == "input_ids" and "attention_mask" in row:
            row[name] = row[name][row["attention_mask"].bool()]
        yield row


def take(passages: Iterator[Passage], tokens: float, count: float = np.inf) -> list[Passage]:
    """Take passages until they have so many tokens, or are so many."""
    taken, total = list[Passage](), 0
    while total < tokens and len(taken) < count and (passage := next(passages, None)):
        taken.append(passage)
        total += len(passage.ids)
    return taken


def warning_if_short(passages: Sequence[Passage], wanted: int) -> str | None:
    """Positions that calibration never saw get no say in the rounding or the repair."""
    lengths = [len(each.ids) for each in passages]
    typical = int(np.median(np.repeat(lengths, lengths)))
    if typical * _TOO_SHORT >= wanted or passages[0].source:
        return None
    return (
        f"The calibration texts have about {typical} tokens, but the target's sequence has "
        f"{wanted}. "
        "The result may be much worse on long texts than its report shows. Join the texts into "
        "longer ones."
    )
