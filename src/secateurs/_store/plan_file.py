"""Writing and reading a plan as versioned JSON."""

import json
from itertools import pairwise
from typing import Any

from torch import nn

from secateurs._errors import SecateursError, summarise
from secateurs._graph.surgery.plan import PLAN_ATTRIBUTE, Cut, Kept, Plan, fits_result
from secateurs._graph.surgery.reductions import reduction_from_json, reduction_to_json

FORMAT = 3
_KIND = "secateurs plan"


def to_json(plan: Plan) -> str:
    content = {
        "kind": _KIND,
        # The oldest format that holds the plan, so that earlier releases read it if they can.
        "format": max(map(_format_of, plan._cuts), default=1),
        "original_shapes": plan._original_shapes,
        "kept": plan.kept,
        "removed": plan.removed,
        "cuts": [*map(_cut_content, plan._cuts)],
    }
    return json.dumps(content, separators=(",", ":")) + "\n"


def _format_of(cut: Cut) -> int:
    return 3 if cut.reductions else 2 if cut.ranks else 1


def _cut_content(cut: Cut) -> dict[str, Any]:
    content = {"kept": cut.kept, "integers": cut.integers, "stand_ins": cut.placeholders}
    optional = {"ranks": cut.ranks, "adapters": [*map(reduction_to_json, cut.reductions)]}
    return content | {name: value for name, value in optional.items() if value}


def from_json(text: str | bytes) -> Plan:
    try:
        content = json.loads(text)
        if content["kind"] != _KIND:
            raise ValueError("it was written by another program")
        if content["format"] > FORMAT:
            raise SecateursError(
                f"The plan has format {content['format']}, but this version of secateurs reads up "
                f"to format {FORMAT}. Upgrade secateurs."
            )
        return Plan(
            kept=_kept(content["kept"]),
            removed=list(content["removed"]),
            _original_shapes={
                key: _non_negative_integers(shape)
                for key, shape in content["original_shapes"].items()
            },
            _cuts=tuple(map(_cut, content["cuts"])),
        )
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise SecateursError(f"The plan is damaged ({summarise(error)}).") from error


def _cut(content: Any) -> Cut:
    integers, ranks = (
        dict(zip(numbers, _non_negative_integers([*numbers.values()]), strict=True))
        for numbers in (content["integers"], content.get("ranks", {}))
    )
    placeholders = {
        path: (kind, _non_negative_integers([n])[0])
        for path, (kind, n) in content["stand_ins"].items()
    }
    reductions = tuple(map(reduction_from_json, content.get("adapters", ())))
    return Cut(_kept(content["kept"]), integers, placeholders, ranks, reductions)


def _kept(content: Any) -> Kept:
    kept = {
        key: {int(a): _non_negative_integers(i) for a, i in axes.items()}
        for key, axes in content.items()
    }
    for key, axes in kept.items():
        for axis, indices in axes.items():
            if axis < 0 or not indices or any(a >= b for a, b in pairwise(indices)):
                raise ValueError(f"the indices for '{key}' are not an ascending list")
    return kept


def _non_negative_integers(numbers: Any) -> list[int]:
    if not isinstance(numbers, list) or any(type(n) is not int or n < 0 for n in numbers):
        raise ValueError("expected a list of whole numbers")
    return numbers


def attach(model: nn.Module, plan: Plan) -> None:
    """Store the plan on the cut model."""
    vars(model)[PLAN_ATTRIBUTE] = to_json(plan)


def attached(model: nn.Module) -> Plan | None:
    """Return the plan that made this model, or None if it was never cut.

    A model whose layers have been replaced since the cut counts as a new original.
    """
    plan = from_json(vars(model)[PLAN_ATTRIBUTE]) if PLAN_ATTRIBUTE in vars(model) else None
    return plan if plan and fits_result(plan, model) else None
