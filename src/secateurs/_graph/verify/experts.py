"""Checking that a model without some experts equals the original that never chooses them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.models import throwaway
from secateurs._graph.rules.labels import Labels
from secateurs._graph.surgery.integers import Integers
from secateurs._graph.trace.contractions import CONTRACTIONS
from secateurs._graph.trace.intercept import Interceptor
from secateurs._graph.trace.mixtures import Mixture
from secateurs._graph.trace.nodes import operator_name
from secateurs._graph.verify.bindings import Binding
from secateurs._graph.verify.precision import without_tf32

# Mixtures, each with a mask of the experts that stay.
KeptExperts = Sequence[tuple[Mixture, np.ndarray]]


def equals_masked(small: nn.Module, original: nn.Module, call: Call, kept: KeptExperts) -> bool:
    """Whether `small` gives the outputs of the original that never chooses the removed experts."""
    try:
        actual, expected = masked_outputs(small, call), masked_outputs(original, call, kept)
    except Exception:
        return False
    return len(actual) == len(expected) and all(map(close, actual, expected))


def masked_outputs(
    model: nn.Module, call: Call, kept: KeptExperts = (), block: str = ""
) -> list[Tensor]:
    """Run the model with its routers' scores at minus infinity for the experts that go.

    `block` is the part of the model that the call uses. It runs in float32 at least, because in
    half precision scores often tie, and which expert wins a tie depends on their number.
    """
    model, masker = throwaway(model), _RouterMasker()
    model.get_submodule(block)._apply(_widened)
    for mixture, stays in kept:
        router = model.get_submodule(mixture.router.node.scope.path)
        router.register_forward_pre_hook(masker.expecting(stays))
    call = trees.mapped(_widened, call.fresh())
    with without_tf32(), masker.running():
        return trees.tensors(call.apply(model))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


class _RouterMasker(Interceptor):
    """Masks the first product, after a router is entered, that has one output for each expert."""

    _stays: np.ndarray | None = None

    def expecting(self, stays: np.ndarray) -> Callable[..., None]:
        return lambda *_: setattr(self, "_stays", stays)

    def handle(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, stays = op(*args, **kwargs), self._stays
        is_product = operator_name(op) in CONTRACTIONS
        if stays is None or not is_product or result.shape[-1:] != stays.shape:
            return result
        self._stays = None
        return result.masked_fill(torch.from_numpy(~stays).to(result.device), -torch.inf)


def block_calls(model: nn.Module, call: Call, mixtures: Sequence[Mixture]) -> dict[Mixture, Call]:
    """Return for each mixture a call that runs only its block, and gives its first output."""
    model, calls = throwaway(model), {}

    def watch(mixture: Mixture) -> None:
        def run_block(model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
            return trees.tensors(model.get_submodule(mixture.block.path)(*args, **kwargs))[0]

        def keep(module: nn.Module, args: Any, kwargs: Any) -> None:
            calls[mixture] = Call(args, kwargs, run_block).fresh()

        model.get_submodule(mixture.block.path).register_forward_pre_hook(keep, with_kwargs=True)

    for mixture in mixtures:
        watch(mixture)
    call.outputs(model)
    return calls


def count_guesses(
    model: nn.Module, mixture: Mixture, labels: Labels, taken: set[str]
) -> Iterator[tuple[Binding, ...]]:
    """Propose the block's integers that hold the number of experts, the likeliest set first."""
    integers, block = Integers(model), model.get_submodule(mixture.block.path)
    paths = [
        path
        for path, module in block.named_modules(prefix=mixture.block.path)
        if mixture.member_of(path) is None and not type(module).__module__.startswith("torch.")
    ]
    # A config is left out, because the model's other blocks read it too.
    equal = [
        Binding(each, labels)
        for path in paths
        for each in integers.of(path)
        if each.value == mixture.count
        and each.address not in taken
        and each.address == f"{path}.{each.name}".lstrip(".")
    ]
    named = tuple(each for each in equal if "expert" in each.integer.name.lower())
    yield from dict.fromkeys([named, tuple(equal), *((*named, each) for each in equal)])
