"""Checking that placeholders have the effect of removing their branches."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway
from secateurs._graph.branches import Branch
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.plan import Cut, Placeholders
from secateurs._graph.verify.precision import without_tf32
from secateurs._graph.verify.smoke_test import smoke_test_failure


def can_remove(
    model: nn.Module,
    branches: Sequence[Branch],
    placeholders: Placeholders,
    call: Call,
    others: Sequence[Call] = (),
) -> bool:
    """Whether the model with placeholders equals the one whose branches output zeros."""
    silenced, swapped = throwaway(model), throwaway(model)
    for branch in branches:
        silenced.get_submodule(branch.modules[-1]).register_forward_hook(_silence)
    apply_cut(swapped, Cut(placeholders=placeholders))
    with seeded(0), without_tf32():
        expected = call.outputs(silenced)
    return smoke_test_failure(model, swapped, call, others, expected) is None


def _silence(module: nn.Module, args: Any, output: Any) -> Any:
    first, *others = trees.tensors(output)
    return trees.refilled(output, [first.new_zeros(first.shape), *others])
