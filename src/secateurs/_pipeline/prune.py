"""Surgery alone, without data."""

import math
from typing import Any

import numpy as np
from torch import nn

from secateurs._audit.report import Report
from secateurs._data.calls import Forward
from secateurs._data.isolation import isolated
from secateurs._errors import require_number
from secateurs._pipeline.common import analyse_inputs, counted, operate, require_groups
from secateurs._scores.magnitude import magnitude_orders
from secateurs._store.result import Result
from secateurs._structure.analysis import verify
from secateurs._structure.protection import Protect


def prune(
    model: nn.Module,
    inputs: Any,
    *,
    remove: float = 0.3,
    forward: Forward | None = None,
    protect: Protect = None,
) -> Result:
    """Remove a share of every group's units, those with the smallest weights.

    The weights that stay keep their values and nothing is repaired, so expect to fine-tune.

    Args:
        model: Any module. It is not changed.
        inputs: One call's arguments: a tensor, a tuple or list of them, or a mapping of keywords.
        remove: The share of each group to remove. It is rounded up, but one unit always stays.
        forward: A function of the model and the inputs, which returns the outputs that matter.
        protect: Modules, or patterns of their names, whose tensors stay whole.
    """
    require_number("remove", remove, lambda share: 0 <= share < 1, "a share from 0 to below 1")
    with isolated():
        analysis, sound = analyse_inputs(model, inputs, forward, protect), False
        while not sound:
            require_groups(analysis)
            whole = analysis.coupling.widths
            # Rounded first, or 0.3 of 10 would be a little over 3.
            widths = np.array([max(1, n - math.ceil(round(remove * n, 9))) for n in whole])
            kept = analysis.coupling.keeping(magnitude_orders(analysis), widths)
            analysis, sound = verify(analysis, kept)
        small, plan = operate(analysis, kept)
        figures = {
            "original": counted(analysis, whole, analysis.model),
            "candidate": counted(analysis, widths, small),
            "notes": [],
        }
        return Result(small, plan, Report(figures), analysis.call, None)
