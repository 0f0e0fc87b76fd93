"""Making a chain of transformer blocks work on fewer tokens, without knowing their code.

While a block runs, a `TorchFunctionMode` watches for its attention and for the residual sum that
follows. Tokens are merged at that sum, so the feed-forward layers already get fewer.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from secateurs._data import trees
from secateurs._graph.surgery import attention
from secateurs._graph.surgery.merging import Merged, merge, unmerge
from secateurs._graph.surgery.reductions import (
    Kept,
    UnsupportedInputError,
    submodule,
    whole_number,
    whole_numbers,
)

# A block's output carries its `Merged` to the next block, so the model itself keeps no state.
_STATE = "_secateurs_merged"
_SUMS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_PRODUCTS = {"matmul", "__matmul__", "bmm"}
_ATTENTION_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_INNER_OUTPUTS = "output_hidden_states", "output_attentions"
_running = threading.local()  # `skips` is true while the model runs for its usual outputs


@dataclass(frozen=True)
class TokenReduction:
    """How many tokens each block of a chain passes on to the next."""

    method: ClassVar[str] = "tokens"

    blocks: tuple[str, ...]
    # Before the first block, and after each but the last. Other inputs keep the same shares.
    counts: tuple[int, ...]
    protected: int  # leading tokens, such as [CLS], which are never merged
    # The model's usual outputs read so many leading tokens. At 0, and in any other call, such as
    # one of a submodule, all the tokens are computed and unmerged.
    read: int
    by_attention: bool = True  # whether a token counts by the first one's attention, or by its size

    @property
    def fits_config(self) -> bool:
        """If it only skips unread rows, the model that a config builds gives the same outputs."""
        return self.counts[-1] == self.counts[0]

    def apply(self, model: nn.Module) -> Kept:
        for number, path in enumerate(self.blocks):
            block = submodule(model, path)
            for module in filter(attention.can_be_narrowed, block.modules()):
                attention.narrow(module)  # The built-in class hides its attention from the mode.
            vars(block)["forward"] = _Forward(block, self, number)
        model.register_forward_pre_hook(_start_call, with_kwargs=True)
        model.register_forward_hook(_end_call, always_call=True)
        if self.counts[-1] < self.counts[0]:
            names = self.blocks[0].split(".")
            for path in (".".join(names[:n]) for n in range(len(names))):
                submodule(model, path).register_forward_pre_hook(_refuse_inner, with_kwargs=True)
        return {}

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        blocks, counts = tuple(map(str, content["blocks"])), whole_numbers(content["counts"], 1)
        if len(blocks) != len(counts) or sorted(counts, reverse=True) != [*counts]:
            raise ValueError("the counts of tokens do not fall from block to block")
        protected, read = whole_number(content["protected"]), whole_number(content["read"])
        return cls(blocks, counts, protected, read, bool(content["by_attention"]))


def is_reduced(block: nn.Module) -> bool:
    return isinstance(vars(block).get("forward"), _Forward)


def _wants_inner_outputs(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    config = getattr(module, "config", None)
    return any(kwargs.get(name, getattr(config, name, False)) for name in _INNER_OUTPUTS)


def _start_call(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Any flag may ask for more outputs, and training may run a block again after the call."""
    has_flags = any(x is True for x in (*args, *(kwargs | {"return_dict": None}).values()))
    _running.skips = not (has_flags or model.training or _wants_inner_outputs(model, kwargs))


def _end_call(model: nn.Module, args: Any, output: Any) -> None:
    _running.skips = False


def _refuse_inner(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if _wants_inner_outputs(module, kwargs):
        raise UnsupportedInputError(
            "This model merges tokens, so its hidden states and attentions no longer have a row "
            "for each token. To get them, shrink the original without the method 'tokens'."
        )


class _Forward:
    """Takes the place of one block's `forward`."""

    def __init__(self, block: nn.Module, reduction: TokenReduction, number: int) -> None:
        self._block, self._reduction, self._number = block, reduction, number
        self._inner = vars(block).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reduction, x = self._reduction, trees.tensors((args, kwargs))[0]
        is_last = self._number == len(reduction.blocks) - 1
        mode = _Reducing(reduction, x, None if is_last else self._count_after(x))
        if mode.state and any(each.ndim == 4 for each in trees.tensors((args, kwargs))):
            if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
                raise UnsupportedInputError("Once tokens are merged, no mask fits them.")
            # Only while it is traced, transformers passes a mask that hides none of the tokens.
            args, kwargs = trees.mapped(lambda t: None if t.ndim == 4 else t, (args, kwargs))
        with mode:
            forward = self._inner or type(self._block).forward.__get__(self._block)
            output = forward(*args, **kwargs)
        first, *others = trees.tensors(output)
        first = first if mode.is_done else mode.reduced(first)
        if not is_last:
            setattr(first, _STATE, mode.state)
        elif mode.state and mode.state.homes is not None:
            first = unmerge(first, mode.state.homes)
        return trees.refilled(output, [first, *others])

    def _count_after(self, x: Tensor) -> int:
        protected, counts = self._reduction.protected, self._reduction.counts
        before, after = (each - protected for each in counts[self._number :][:2])
        if before == after:  # An exporter could not tell that the formula changes nothing.
            return x.shape[1]
        return protected + ((x.shape[1] - protected) * after + before - 1) // before


class _Reducing(TorchFunctionMode):
    """One call of one block. `count` is None in the last, which computes only what is read."""

    def __init__(self, reduction: TokenReduction, x: Tensor, count: int | None) -> None:
        super().__init__()
        self._reduction, self._input, self._count = reduction, x, count
        self.state: Merged | None = getattr(x, _STATE, None)
        self.is_done = False
        self._read = reduction.read if getattr(_running, "skips", False) else 0
        self._rows = self._read if count is None else 0
        self._has_attended = False
        self._keys: Tensor | None = None  # (examples, heads, tokens, width)
        self._attention: Tensor | None = None  # that the first token pays to each

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._has_attended:
            return self._after_attention(func, name, args, kwargs)
        if name == "scaled_dot_product_attention":
            return self._fused(func, dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs)
        if name == "softmax" and args[0].ndim in (3, 4) and self._is_square(args[0]):
            return self._probabilities(func, args, kwargs)
        if name in _PRODUCTS and args[1].ndim == 4:
            self._keys = args[1].transpose(2, 3)
        return func(*args, **kwargs)

    def reduced(self, x: Tensor) -> Tensor:
        self.is_done, reduction = True, self._reduction
        if self._count is None or self._count == x.shape[1]:
            return x
        if (state := self.state) is None:
            homes = torch.arange(x.shape[1], device=x.device).expand(x.shape[0], -1)
            state = Merged(torch.ones_like(homes).float(), None if self._read else homes)
        keys = x if self._keys is None else self._keys.transpose(1, 2).flatten(2)
        weights = self._attention if reduction.by_attention else None
        weights = state.sizes if weights is None else weights
        x, self.state = merge(x, keys, weights, state, self._count, reduction.protected)
        return x

    def _is_square(self, scores: Tensor) -> bool:
        return scores.shape[-1] == scores.shape[-2] == self._input.shape[1]

    def _bias(self, like: Tensor) -> Tensor | None:
        """Return a bias that gives a merged token the attention of all that it stands for."""
        return self.state.sizes.log().to(like.dtype)[:, None, None] if self.state else None

    def _fused(self, attend: Callable[..., Tensor], given: dict[str, Any]) -> Tensor:
        query, key, mask = given.pop("query"), given.pop("key"), given.pop("attn_mask", None)
        value, tokens, self._has_attended = given.pop("value"), query.shape[-2], True
        if (bias := self._bias(query)) is not None:
            if mask is not None and mask.dtype == torch.bool:
                mask = torch.where(mask, 0, torch.finfo(bias.dtype).min)
            mask = bias if mask is None else mask + bias
        if self._count is not None and self._count != tokens:
            self._keys = key
            if self._reduction.by_attention:
                scale = given.get("scale") or key.shape[3] ** -0.5
                scores = (query[:, :, :1] * scale * key).sum(3)
                scores = scores if bias is None else scores + bias[:, 0]
                self._attention = scores.softmax(2).mean(1)
        if not self._rows or given.get("is_causal"):
            return attend(query, key, value, mask, **given)
        mask = None if mask is None else mask[..., : self._rows, :]
        rows = attend(query[..., : self._rows, :], key, value, mask, **given)
        # The block's own code reshapes this by the number of tokens that it was given.
        return F.pad(rows, (0, 0, 0, tokens - rows.shape[-2]))

    def _probabilities(self, softmax: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        scores, self._has_attended = args[0], True
        by_head = self._input.shape[0], -1, *scores.shape[-2:]
        if (bias := self._bias(scores)) is not None:
            scores = (scores.reshape(by_head) + bias).reshape(scores.shape)
        probabilities = softmax(scores, *args[1:], **kwargs)
        self._attention = probabilities.reshape(by_head)[:, :, 0].mean(1)
        return probabilities

    def _after_attention(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if self._rows and (name in _SUMS or name == "linear"):
            args = [self._read_rows(each) for each in args]
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if name in _SUMS and not self.is_done and any(each is self._input for each in args):
            return self.reduced(result)
        return result

    def _read_rows(self, operand: Any) -> Any:
        has_rows = isinstance(operand, Tensor) and operand.ndim == 3
        return operand[:, : self._rows] if has_rows else operand
