"""Giving the candidate its own inputs, where it reads the raw examples in another way.

It then runs on one example at a time, and its outputs for each token are lined up with the
original's tokens by their places in the text.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._audit.outputs.tasks import EMBEDDING_NAME
from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call, Outputs, Predictor, as_call
from secateurs._errors import SecateursError, summarise


@dataclass(frozen=True)
class Example:
    """One example as one model reads it."""

    call: Call
    tokens: Any = None  # of a text, as an `Encoding` of the tokenizers library
    is_split: bool = False  # into words, from whose starts the tokens' offsets then count

    @staticmethod
    def of(inputs: Any, encoded: Any, raw: Any) -> "Example":
        """`encoded` is what the tokenizer, or the like, returned for the raw example."""
        encodings = getattr(encoded, "encodings", None) or [None]
        return Example(as_call(inputs, nn.Module(), None), encodings[0], isinstance(raw, list))


Reread = Callable[[int], tuple[Example, Example]]  # an example by its index, for both models


@dataclass(frozen=True, kw_only=True)
class RereadCall(Call):
    """The original's call, with the means to read its examples again for the candidate."""

    index: Tensor
    read: Reread

    def for_original(self) -> Call:
        return Call(self.args, self.kwargs, self.forward)

    def for_candidate(self) -> Call:
        """The same examples in one call, which is possible only if they are alike."""
        pairs = [*map(self.read, set(self.index.tolist()))]
        if all(_are_equal(*pair) for pair in pairs):
            return self.for_original()
        if len(pairs) > 1:
            raise SecateursError("The two models read the examples in different ways.")
        return pairs[0][1].call.resized(self.size)


def with_rereading(batch: Batch, read: Reread | None) -> Batch:
    if read is None or batch.index is None:
        return batch
    return replace(batch, call=RereadCall(**vars(batch.call), index=batch.index, read=read))


def own_outputs(predict: Predictor, call: Call, names: Sequence[str] = ()) -> list[Tensor]:
    """Run the candidate on its own inputs. `names` are its outputs', if it returns none."""
    if not isinstance(call, RereadCall):
        return predict(call)
    pairs, ids = [*map(call.read, call.index.tolist())], trees.tensors(call)[0]
    if all(_are_equal(*pair) for pair in pairs):
        return predict(call.for_original())
    mask, rows = call.kwargs.get("attention_mask"), []
    for row, (old, new) in enumerate(pairs):
        own = trees.mapped(lambda tensor: tensor.to(ids.device), new.call)
        outputs = predict(replace(own, forward=call.forward))
        names = names or getattr(outputs, "names", ())
        pads_left = mask is not None and not mask[row, 0]
        rows.append(
            [
                _aligned(torch.atleast_1d(output.cpu()), name, old, new, ids.shape[1], pads_left)
                for output, name in zip(outputs, names or [""] * len(outputs), strict=True)
            ]
        )
    try:
        joined = Outputs(map(torch.cat, zip(*rows, strict=True)))
    except RuntimeError as error:
        raise SecateursError(
            "The two models read the examples in different ways, and the candidate's outputs "
            f"cannot be lined up with the original's ({summarise(error)})."
        ) from error
    joined.names = tuple(names)
    return joined


def _are_equal(old: Example, new: Example) -> bool:
    pairs = zip(trees.tensors(old.call), trees.tensors(new.call), strict=False)
    return old.call.outline() == new.call.outline() and all(torch.equal(*each) for each in pairs)


def _aligned(
    output: Tensor, name: str, old: Example, new: Example, length: int, pads_left: bool
) -> Tensor:
    """Give an output with a row for each token the `length` rows of the original's."""
    is_pooled = output.ndim == 2 and output.is_floating_point() and not name.endswith("_logits")
    if is_pooled or not (old.tokens and new.tokens) or output.shape[1:2] != (len(new.tokens),):
        return output
    are_vectors = output.ndim == 3 and bool(EMBEDDING_NAME.search(name))
    predicts_tokens = output.ndim == 3 and not are_vectors and output.shape[2] > max(new.tokens.ids)
    places = _counterparts(old, new, by_end=predicts_tokens or name == "end_logits")
    if are_vectors:  # Their mean is the text's embedding, so every token must still count in it.
        own_mask, mask = (torch.tensor(x.tokens.attention_mask).bool() for x in (new, old))
        output = output + output[0, own_mask].mean(0) - output[0, places][mask].mean(0)
    padding = [places[-1]] * (length - len(places))
    return output[:, padding + places if pads_left else places + padding]


def _counterparts(old: Example, new: Example, by_end: bool) -> list[int]:
    """For each of the original's tokens, the candidate's in which it starts, or else ends."""
    own = {span: place for place, span in enumerate(_spans(new))}
    ordinary = [span for span in own if span[0]]
    starts, ends = ([span[side] for span in ordinary] for side in (0, 1))

    def counterpart(span: tuple[Any, Any, int]) -> int:
        if span in own or not (span[0] and ordinary):
            return own.get(span, len(own) - 1)
        found = bisect_left(starts, span[1]) - 1 if by_end else bisect_right(ends, span[0])
        return own[ordinary[min(max(found, 0), len(ordinary) - 1)]]

    return [*map(counterpart, _spans(old))]


def _spans(example: Example) -> list[tuple[Any, Any, int]]:
    """Each token's start and end, which special tokens lack, and how many before it share them."""
    tokens, seen, spans = example.tokens, Counter[Any](), []
    places = tokens.sequence_ids, tokens.word_ids, tokens.offsets, tokens.attention_mask
    for text, word, offsets, is_read in zip(*places, strict=True):
        span: Any = None, is_read
        if text is not None and is_read:
            span = tuple((text, word if example.is_split else 0, each) for each in offsets)
        spans.append((span[0], span[1], seen[span]))
        seen[span] += 1
    return spans
