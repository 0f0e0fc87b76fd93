"""Texts that are passed from Python with `tokenizer=`, as a Dataset of the model's inputs."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from secateurs._audit.own_inputs import Example
from secateurs._audit.task_metrics.interface import TaskContext
from secateurs._data.calls import Forward, positional_parameters
from secateurs._errors import SecateursError
from secateurs._inputs.chats import as_conversation, rendered
from secateurs._inputs.examples.texts import clipped, needs_prefix_space
from secateurs._inputs.prompts import prompted, prompts_of
from secateurs._runtimes.protocol import FileModule

_PADDING_STEP = 8  # texts of similar length get one shape, and so share batches
_IGNORED = -100


@dataclass(frozen=True)
class TokenizedTexts(Dataset):
    """Each text is a string, a tuple of two strings or a list of words."""

    texts: Sequence[Any]
    labels: Sequence[Any] | None
    context: TaskContext
    arguments: dict[str, str]  # the model's name for each of the tokenizer's outputs
    as_one_argument: bool  # whether the model takes them in one dict, as a SentenceTransformer does

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Any:
        inputs, tokens = self.encoded(index)
        if self.labels is None:
            return inputs
        label = self.labels[index]
        if isinstance(self.texts[index], list) and isinstance(label, list):
            return inputs, self._token_labels(index, tokens.word_ids(), label)
        return inputs, torch.as_tensor(self._number(label))

    def example(self, index: int) -> Example:
        inputs, tokens = self.encoded(index)
        return Example.of(default_collate([inputs]), tokens, self.texts[index])

    def encoded(self, index: int) -> tuple[Any, Any]:
        """Return the model's inputs, and all that the tokenizer gave."""
        text, tokenizer, longest = self.texts[index], self.context.tokenizer, self.context.longest
        pads = tokenizer.pad_token is not None and "attention_mask" in self.arguments.values()
        if isinstance(text, list) and needs_prefix_space(tokenizer):
            text = [f" {word}" for word in text]
        parts = text if isinstance(text, tuple) else [text]
        tokens = tokenizer(
            *(clipped(x, tokenizer, longest) if isinstance(x, str) else x for x in parts),
            is_split_into_words=isinstance(text, list),
            truncation=True,
            max_length=longest,
            padding=pads,
            pad_to_multiple_of=_PADDING_STEP if pads and longest % _PADDING_STEP == 0 else None,
        )
        named = {name: torch.tensor(tokens[key]) for key, name in self.arguments.items()}
        return (named,) if self.as_one_argument else named, tokens

    def halves(self) -> "TokenizedTexts":
        """Each pair as two examples, for a model that embeds one text at a time."""
        labels = None if self.labels is None else [x for x in self.labels for _ in range(2)]
        texts = [text for pair in self.texts for text in pair]
        return replace(self, texts=texts, labels=labels)

    def _token_labels(self, index: int, word_ids: list[int | None], labels: list[Any]) -> Tensor:
        """A word's label goes to its first token."""
        if len(labels) != len(self.texts[index]):
            raise SecateursError(
                f"Example {index} has {len(self.texts[index])} words, but {len(labels)} labels."
            )
        spread = torch.full([len(word_ids)], _IGNORED)
        for word, label in enumerate(labels):
            if word in word_ids:
                spread[word_ids.index(word)] = self._number(label)
        return spread

    def _number(self, label: Any) -> Any:
        if not isinstance(label, str):
            return label
        if label not in self.context.class_names:
            raise SecateursError(
                f"The label {label!r} is neither a number nor one of the model's classes "
                f"{list(self.context.class_names[:12])}."
            )
        return self.context.class_names.index(label)


def texts_and_labels(
    data: Any, has_word_labels: bool = True
) -> tuple[list[Any], list[Any] | None] | None:
    """Read `texts` or `(texts, labels)`. Data of any other form gives None."""
    is_labelled = isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str)
    given = data[0] if is_labelled else data
    is_numeric = isinstance(given, Tensor) or (
        isinstance(given, np.ndarray) and given.dtype.kind in "biuf"
    )
    texts = None if is_numeric else _as_list(given)
    if not (texts and all(map(_is_text, texts))):
        return None
    labels = _as_list(data[1]) if is_labelled else None
    if labels is not None and len(labels) != len(texts):
        raise SecateursError(f"There are {len(texts):,} texts, but {len(labels):,} labels.")
    has_word_labels &= labels is not None and isinstance(labels[0], list)
    if not has_word_labels and all(not isinstance(t, str) and len(t) == 2 for t in texts):
        return [tuple(pair) for pair in texts], labels
    return [text if isinstance(text, str) else list(text) for text in texts], labels


def _as_list(values: Any) -> list[Any] | None:
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Sequence) and not isinstance(values, str) else None


def _is_text(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(part, str) for part in parts)


def tokenized(data: Any, model: nn.Module, forward: Forward | None, context: TaskContext) -> Any:
    """Return texts as a Dataset for this model, and data of any other form as it is."""
    if context.tokenizer is not None and isinstance(data, list):
        data = [_as_text(number, each, context.tokenizer) for number, each in enumerate(data)]
    if context.tokenizer is None or (found := texts_and_labels(data)) is None:
        return data
    prompts = prompts_of(model)
    return for_model([prompted(x, prompts) for x in found[0]], found[1], model, forward, context)


def for_model(
    texts: Sequence[Any],
    labels: Any,
    model: nn.Module,
    forward: Forward | None,
    context: TaskContext,
) -> TokenizedTexts:
    offered = list(context.tokenizer("a"))
    annotations = [str(each.annotation) for each in positional_parameters(model, forward)]
    if len(annotations) == 1 and "dict[" in annotations[0].lower():
        return TokenizedTexts(texts, labels, context, {name: name for name in offered}, True)
    return TokenizedTexts(texts, labels, context, _model_arguments(model, forward, offered), False)


def _as_text(number: int, example: Any, tokenizer: Any) -> Any:
    messages = as_conversation(location := f"Example {number}", example)
    return rendered(location, messages, tokenizer) if messages else example


def _model_arguments(
    model: nn.Module, forward: Forward | None, offered: list[str]
) -> dict[str, str]:
    """Match the tokenizer's outputs to the model's arguments: by name, or else in order."""
    if isinstance(model, FileModule) and forward is None:
        names = model.input_names
    else:
        parameters = inspect.signature(forward or model.forward).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        if "input_ids" in parameters:
            names = list(parameters)
        else:
            names = [each.name for each in positional_parameters(model, forward)]
            names = offered if takes_any and not names else names
    if "input_ids" in names:
        return {name: name for name in offered if name in names}
    in_order = [name for name in ("input_ids", "attention_mask") if name in offered]
    return dict(zip(in_order, names, strict=False))
