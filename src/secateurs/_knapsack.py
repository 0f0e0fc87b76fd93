"""The multiple-choice knapsack: one option from each group, for the least loss within limits."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import block_diag

from secateurs._data.isolation import silenced

# A count, not a time, so that the solver's answer does not depend on the machine.
_MOST_NODES = 200


@silenced()  # The solver's C code now and then prints a line.
def knapsack(
    losses: Sequence[np.ndarray], costs: Sequence[np.ndarray], limits: np.ndarray
) -> list[int] | None:
    """Return each group's option, or None if none fit. A group's costs are (limits, options)."""
    loss, cost = np.concatenate(losses), np.concatenate(costs, axis=1)
    # The solver's tolerances are absolute, so both sides are brought to a moderate size.
    scale = np.maximum(np.abs(cost).max(1), 1e-30)
    solution = milp(
        1e3 * loss / max(np.abs(loss).max(), 1e-30),
        integrality=np.ones(len(loss)),
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(block_diag([np.ones((1, len(each))) for each in losses]), 1, 1),
            LinearConstraint(cost / scale[:, None], ub=limits / scale),
        ],
        # With presolve, the solver prints more often.
        options={"node_limit": _MOST_NODES, "mip_rel_gap": 1e-3, "presolve": False},
    )
    if solution.x is None:
        return None
    ends = np.cumsum([len(each) for each in losses])
    return [int(part.argmax()) for part in np.split(solution.x, ends[:-1])]
