"""The record of what was cut, from which a fresh instance of the original can be cut alike."""

from dataclasses import dataclass, field

from torch import nn

from secateurs._graph.surgery.reductions import InputReduction, Kept

# A result's model carries its plan, as text, so that a later cut can add to it.
PLAN_ATTRIBUTE = "_secateurs_plan"

Shapes = dict[str, list[int]]
# By module: a kind of placeholder, and the length of the tuple that it returns, or 0.
Placeholders = dict[str, tuple[str, int]]


@dataclass(frozen=True)
class Cut:
    """The edits of one round of cutting."""

    kept: Kept = field(default_factory=dict)  # by the name under which a module reads the tensor
    integers: dict[str, int] = field(default_factory=dict)  # new values, by address
    placeholders: Placeholders = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)  # of the modules that are factored
    reductions: tuple[InputReduction, ...] = ()


@dataclass(frozen=True, repr=False)
class Plan:
    """What was taken out of the original model, over all the times that it was cut.

    Attributes:
        kept: For every sliced tensor, by its key in the original's state dict,
            `{axis: ascending list of kept indices}`.
        removed: The keys of the original's state dict that are gone.
    """

    kept: Kept
    removed: list[str]
    _original_shapes: Shapes
    _cuts: tuple[Cut, ...]

    def __repr__(self) -> str:
        return f"Plan({len(self.kept)} tensors sliced, {len(self.removed)} removed)"


def state_shapes(model: nn.Module) -> Shapes:
    state = model.state_dict()
    return {key: list(entry.shape) for key, entry in state.items() if hasattr(entry, "shape")}


def extended(
    earlier: Plan | None, before: nn.Module, after: nn.Module, cut: Cut, kept: Kept
) -> Plan:
    """Return the plan of a model that has been cut once more. `kept` is by state-dict key."""
    plan = earlier or Plan({}, [], state_shapes(before), ())
    composed = {key: dict(axes) for key, axes in plan.kept.items()}
    for key in filter(plan._original_shapes.__contains__, kept):
        axes = composed.setdefault(key, {})
        for axis, indices in kept[key].items():
            axes[axis] = [axes[axis][index] for index in indices] if axis in axes else indices
    remaining = state_shapes(after)
    return Plan(
        kept={key: axes for key, axes in composed.items() if key in remaining},
        removed=[key for key in plan._original_shapes if key not in remaining],
        _original_shapes=plan._original_shapes,
        _cuts=(*plan._cuts, cut),
    )


def fits_result(plan: Plan, model: nn.Module) -> bool:
    """Whether the model still has the tensors that the plan left it with."""
    shapes = state_shapes(model)
    return all(
        shapes.get(key)
        == [len(plan.kept.get(key, {}).get(axis, range(n))) for axis, n in enumerate(shape)]
        for key, shape in plan._original_shapes.items()
        if key not in plan.removed
    )
