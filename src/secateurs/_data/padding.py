"""The positions that an attention mask hides, whose outputs nobody reads."""

from collections.abc import Mapping

import torch
from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close

_MASK = "attention_mask"


def attention_mask(call: Call) -> Tensor | None:
    return next((tensor for path, tensor in trees.located(call) if path[-1] == _MASK), None)


def without_padding(values: Tensor, call: Call) -> Tensor:
    """Return the values with zeros at the positions that the call's attention mask hides."""
    mask = attention_mask(call)
    if mask is None or values.ndim <= mask.ndim or values.shape[: mask.ndim] != mask.shape:
        return values
    hidden = (mask == 0).to(values.device)
    return values.masked_fill(hidden.view(*mask.shape, *[1] * (values.ndim - mask.ndim)), 0)


def close_where_read(
    actual: Tensor, expected: Tensor, inputs: Mapping[str, Tensor], slack: float
) -> bool:
    """Compare two outputs, except at padding, where rounding errors can grow a thousandfold."""
    call = Call((), dict(inputs))
    # The new axis lets an output with one number for each token count too.
    actual, expected = (without_padding(x[..., None], call) for x in (actual, expected))
    return close(actual, expected, slack)


def with_padded_ends(call: Call) -> Call | None:
    """Hide the first and the last quarter of each sequence. Return None if there is no mask."""
    tensors, is_changed = [], False
    for path, tensor in trees.located(call):
        if tensor.ndim == 2 and (path[-1] == _MASK or (tensor == 1).all()):
            quarter, padded = tensor.shape[1] // 4, torch.zeros_like(tensor)
            padded[:, quarter : -quarter or None] = tensor[:, quarter : -quarter or None]
            tensor, is_changed = padded.where(padded.any(1, keepdim=True), tensor), True
        tensors.append(tensor)
    return trees.refilled(call, tensors) if is_changed else None
