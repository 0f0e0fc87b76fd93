"""The private copy and the analysis with which the public calls begin."""

from typing import Any

from torch import nn

from secateurs._data.calls import Forward, as_call, checked_outputs
from secateurs._data.devices import with_float64
from secateurs._data.models import own_copy, require_finite_weights, throwaway
from secateurs._graph.analysis import Analysis, analyse
from secateurs._graph.protection import Protect


def checked_copy(model: nn.Module) -> nn.Module:
    duplicate = with_float64(own_copy(model))
    require_finite_weights(duplicate)
    return duplicate


def analyse_inputs(
    model: nn.Module, inputs: Any, forward: Forward | None, protect: Protect
) -> Analysis:
    own = checked_copy(model)
    call = as_call(inputs, own, forward).fresh()
    checked_outputs(call, throwaway(own))
    return analyse(own, call, protect, model)
