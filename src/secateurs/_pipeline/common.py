"""The steps with which the public calls begin and end."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from secateurs._costs import counts
from secateurs._data.calls import Forward, as_call, checked_outputs
from secateurs._data.models import count_parameters, own_copy, require_finite_weights, throwaway
from secateurs._errors import SecateursError
from secateurs._graph.analysis import Analysis, analyse
from secateurs._graph.protection import Protect
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.configs import has_config
from secateurs._graph.surgery.plan import Cut, Placeholders, Plan, extended
from secateurs._graph.verify.uniform import config_edits
from secateurs._store.plan_file import attached

_NO_CONFIG = (
    "The model's config cannot describe this cut, so from_pretrained will not open what "
    "save_pretrained writes. Use result.save and secateurs.load, or cut with uniform=True."
)


def sound_copy(model: nn.Module) -> nn.Module:
    duplicate = own_copy(model)
    require_finite_weights(duplicate)
    return duplicate


def analyse_inputs(
    model: nn.Module, inputs: Any, forward: Forward | None, protect: Protect
) -> Analysis:
    own = sound_copy(model)
    call = as_call(inputs, own, forward).fresh()
    checked_outputs(call, throwaway(own))
    return analyse(own, call, protect, model)


def require_groups(analysis: Analysis) -> None:
    if analysis.coupling.groups:
        return
    pinned = analysis.coupling.pinned
    lines = dict.fromkeys(f"\n  {g.name}: {g.pin.reason} ({g.pin.source})" for g in pinned if g.pin)
    reasons = "".join(list(lines)[:5])
    cause = f"all its channels are pinned.{reasons}" if pinned else "no layer with weights ran."
    raise SecateursError(
        f"The model has nothing to cut: {cause}\n"
        "secateurs.inspect(model, inputs) lists the channels, and why each stays."
    )


def final_cut(
    analysis: Analysis, kept: np.ndarray, placeholders: Placeholders, is_factored: bool
) -> tuple[Cut, list[str]]:
    """The cut with the edits to a Hugging Face config, or else with a note that it has none."""
    cut = analysis.cut(kept, placeholders)
    if not has_config(analysis.model):
        return cut, []
    if placeholders or is_factored or (edits := config_edits(analysis, kept)) is None:
        return cut, [_NO_CONFIG]
    return replace(cut, integers=cut.integers | edits), []


def warn_about_config(notes: list[str]) -> None:
    if _NO_CONFIG in notes:
        warnings.warn(_NO_CONFIG, stacklevel=3)


def operate(analysis: Analysis, cut: Cut) -> tuple[nn.Module, Plan]:
    """A cut model that shares nothing with any other, and its plan."""
    small = own_copy(analysis.model)
    by_key = apply_cut(small, cut)
    return small, extended(attached(analysis.model), analysis.model, small, cut, by_key)


def counted(analysis: Analysis, sizes: np.ndarray, model: nn.Module) -> dict[str, Any]:
    return {"macs": round(counts.macs(analysis)(sizes)), "params": count_parameters(model)}
