"""The steps with which the public calls begin and end."""

from typing import Any

import numpy as np
from torch import nn

from secateurs._costs import counts
from secateurs._data.calls import Call, Forward, as_call, checked_outputs
from secateurs._data.models import count_parameters, own_copy, require_finite_weights, throwaway
from secateurs._errors import SecateursError
from secateurs._store.plan_file import attached
from secateurs._structure.analysis import Analysis, analyse
from secateurs._structure.plan import Plan, extended
from secateurs._structure.protection import Protect
from secateurs._structure.surgery import apply_cut


def sound_copy(model: nn.Module) -> nn.Module:
    duplicate = own_copy(model)
    require_finite_weights(duplicate)
    return duplicate


def analyse_inputs(
    model: nn.Module, inputs: Any, forward: Forward | None, protect: Protect
) -> Analysis:
    own = sound_copy(model)
    call: Call = as_call(inputs, own, forward).fresh()
    checked_outputs(call, throwaway(own))
    return analyse(own, call, protect, model)


def require_groups(analysis: Analysis) -> None:
    if analysis.coupling.groups:
        return
    pinned = analysis.coupling.pinned
    reasons = [f"\n  {g.name}: {g.pin.reason} ({g.pin.source})" for g in pinned[:5] if g.pin]
    raise SecateursError(
        "The model has nothing to cut: "
        + (
            f"all its channels are pinned.{''.join(reasons)}"
            if pinned
            else "no layer with weights ran."
        )
        + "\nsecateurs.inspect(model, inputs) lists the channels, and why each stays."
    )


def operate(analysis: Analysis, kept: np.ndarray) -> tuple[nn.Module, Plan]:
    """A cut model that shares nothing with any other, and its plan."""
    small, cut = own_copy(analysis.model), analysis.cut(kept)
    by_key = apply_cut(small, cut)
    return small, extended(attached(analysis.model), analysis.model, small, cut, by_key)


def counted(analysis: Analysis, widths: np.ndarray, model: nn.Module) -> dict[str, Any]:
    return {"macs": round(counts.macs(analysis)(widths)), "params": count_parameters(model)}
