"""Merging the tokens that matter least into those that resemble them most."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Merged:
    """What the tokens of a batch stand for, after some merges."""

    sizes: Tensor  # (examples, tokens): how many original tokens each is the mean of
    homes: Tensor | None  # (examples, original tokens): the token that each has gone into


def merge(
    x: Tensor, keys: Tensor, attention: Tensor, state: Merged, count: int, protected: int
) -> tuple[Tensor, Merged]:
    """Reduce (examples, tokens, channels) to `count` tokens. The first `protected` stay unmerged.

    A token's score is the attention that it gets, times the distance of its key from the nearest
    key with more attention. So of two alike tokens, only the lesser one is cheap to lose. Those
    with the lowest scores are averaged into the most alike of the others.
    """
    places = torch.arange(x.shape[1], device=x.device)
    is_protected = places < protected
    # No gradient flows through the choice, which is made in float32 so that it has few ties.
    keys = F.normalize(keys.detach().float(), dim=2)
    alike = keys @ keys.transpose(1, 2) - 4 * is_protected.float()
    attention = attention.detach().float() * (1 + 1e-5 * places.float())
    nearest = torch.where(attention[:, None] > attention[:, :, None], alike, -1).amax(2)
    scores = torch.where(is_protected, 1e4 - places.float(), (1 - nearest) * attention)
    order = scores.topk(x.shape[1]).indices
    stay, go = order[:, :count], order[:, count:]

    among_staying = _rows(alike, go).gather(2, stay[:, None].expand(-1, go.shape[1], -1))
    into = among_staying.argmax(2)
    # A product with these weights is far quicker than a scatter in ONNX Runtime.
    weights = (into[:, None] == places[:count, None]) * state.sizes.gather(1, go)[:, None]
    own = state.sizes.gather(1, stay)
    sizes = own + weights.sum(2)
    merged = _rows(x, stay) * (own / sizes)[..., None].to(x.dtype)
    merged = merged + (weights / sizes[..., None]).to(x.dtype) @ _rows(x, go)
    if state.homes is None:
        return merged, Merged(sizes, None)
    moves = order.scatter(1, order, torch.cat([places[:count].expand_as(stay), into], 1))
    return merged, Merged(sizes, moves.gather(1, state.homes))


def unmerge(x: Tensor, homes: Tensor) -> Tensor:
    """Give each original token the values of the one that it has gone into."""
    return _rows(x, homes)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """Pick whole rows for each example, which copies memory where `gather` reads each number."""
    starts = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    return F.embedding(index + starts, x.flatten(0, 1))
