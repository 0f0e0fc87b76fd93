"""What the search needs from a method. To add one, subclass `Method` and name it in `registry`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from secateurs._graph.analysis import Analysis
from secateurs._methods.baseline import Baseline
from secateurs._methods.costs.latency import LatencyModel
from secateurs._methods.costs.terms import Effect
from secateurs._methods.edit import Edit
from secateurs._runtimes.protocol import Artifact, ModuleRuntime
from secateurs._search.allocator import Config
from secateurs._search.budget import MACS, PARAMS, SIZE, TIME, Budget


@dataclass(frozen=True, eq=False)
class Decision:
    """One thing to choose, such as a group's width. The last option leaves the model unchanged.

    A decision with an `effect` is chosen by the allocator, from predicted losses and costs. One
    without it is measured: the search builds the uncut model at its options, from the first on.
    A config changes at most one measured decision.
    """

    key: str
    options: np.ndarray  # ascending whole numbers
    losses: np.ndarray  # the predicted loss at each option, summed over the examples
    effect: Effect | None
    detail: Any = None  # whatever its method needs in order to make the edit
    charged: np.ndarray | None = None  # by option: what it counts as in time, if not as itself
    step: int = 1  # Multiples of this are preferred, because kernels run faster at them.

    def is_changed(self, config: Config) -> bool:
        return config.get(self.key, self.options[-1]) != self.options[-1]


class EditRejected(Exception):
    """The model's code cannot follow an edit, so the search must choose again."""

    def __init__(self, analysis: Analysis | None = None, keys: tuple[str, ...] = ()) -> None:
        self.analysis = analysis  # a narrower analysis, from which to list the decisions anew
        self.keys = keys  # the decisions that must stay at their last option


class Method:
    """A way to shrink a model. One instance serves one search."""

    name: ClassVar[str]  # as in `methods=`; several classes may share one
    subject: ClassVar[str]  # what it does, for progress messages
    saves: ClassVar[frozenset[str]] = frozenset({TIME, SIZE, MACS, PARAMS})
    cuts: ClassVar[bool] = True  # whether it changes the module
    repairs: ClassVar[bool] = True  # whether it cuts weights, and so needs statistics and a repair
    # Whether it makes an `InputReduction`. Its losses are then measured, and not predicted from
    # the statistics. Naming it for a model that it does not suit is an error.
    reduces_input: ClassVar[bool] = False
    has_exact_savings: ClassVar[bool] = False  # which change no output, and need no budget

    def __init__(self, baseline: Baseline, budget: Budget) -> None:
        self.baseline, self.budget = baseline, budget
        self.notes: list[str] = []  # for the report

    @classmethod
    def conflict(
        cls, runtime: ModuleRuntime, uniform: bool, original: Artifact | None
    ) -> str | None:
        """Return why the method cannot go with these options. Naming it is then an error."""
        return None

    @classmethod
    def is_automatic(cls, runtime: ModuleRuntime, original: Artifact | None) -> bool:
        """Whether "auto" may select it."""
        return True

    @classmethod
    def obstacle(cls, analysis: Analysis) -> str | None:
        """Return why this model gives the method nothing to work on."""
        return None

    def decisions(self, analysis: Analysis) -> list[Decision]:
        raise NotImplementedError

    def for_target(self, decision: Decision, latency: LatencyModel | None) -> Decision:
        """Keep the options that are worth choosing. `latency` is given if time is to be saved."""
        return decision

    def edit(self, edit: Edit, decisions: list[Decision], config: Config) -> Edit:
        """Add this method's part to the earlier methods' edit, or raise `EditRejected`."""
        raise NotImplementedError
