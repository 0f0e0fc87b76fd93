"""Checking that stand-ins do what removing their branches means: that these add nothing."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway
from secateurs._structure.branches import Branch
from secateurs._structure.plan import Cut, StandIns
from secateurs._structure.rehearsal import failed_rehearsal
from secateurs._structure.surgery import apply_cut


def stands_in(
    model: nn.Module,
    branches: Sequence[Branch],
    stand_ins: StandIns,
    call: Call,
    others: Sequence[Call] = (),
) -> bool:
    silenced, swapped = throwaway(model), throwaway(model)
    for branch in branches:
        silenced.get_submodule(branch.modules[-1]).register_forward_hook(_silence)
    apply_cut(swapped, Cut(stand_ins=stand_ins))
    with seeded(0):
        expected = call.outputs(silenced)
    return failed_rehearsal(model, swapped, call, others, expected) is None


def _silence(module: nn.Module, args: Any, output: Any) -> Any:
    first, *others = trees.tensors(output)
    return trees.refilled(output, [first.new_zeros(first.shape), *others])
