"""The methods that exist, and those that `methods=` selects."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from secateurs._errors import SecateursError, option, option_name
from secateurs._graph.analysis import Analysis
from secateurs._methods.channels.method import Channels
from secateurs._methods.depth import Depth
from secateurs._methods.lowrank import LowRank
from secateurs._methods.protocol import Method
from secateurs._methods.quantize import BFloat16, Compile, Float8, Float16, Int4, Int8
from secateurs._methods.resolution.method import Resolution
from secateurs._methods.tokens.method import Tokens
from secateurs._methods.vocabulary.method import Vocabulary
from secateurs._runtimes.protocol import Artifact, ModuleRuntime
from secateurs._search.budget import SIZE, Budget, WholeFrontier

# Edits are made in this order.
METHODS: tuple[type[Method], ...] = (
    Channels,
    Depth,
    LowRank,
    Vocabulary,
    Resolution,
    Tokens,
    Int8,
    Int4,
    Float16,
    BFloat16,
    Float8,
    Compile,
)
AUTO = "auto"
NAMES = (AUTO, *dict.fromkeys(each.name for each in METHODS))


def read_methods(given: Any, known: Sequence[str] = NAMES) -> frozenset[str]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    names = list(given) if is_several else [given]
    if not names or any(name not in known for name in names):
        raise SecateursError(
            f"{option_name('methods')} takes one or more of {tuple(known)}, but got {given!r}."
        )
    return frozenset(names)


@dataclass(frozen=True)
class MethodRequest:
    """The names in `methods=`, with the other options that decide what they select."""

    names: frozenset[str]
    budget: Budget
    uniform: bool
    only_channels: bool = False  # of the methods that cut, as a schedule with gates needs
    has_criterion: bool = False  # which would count for nothing if "auto" cut in another way

    def select(
        self, runtime: ModuleRuntime, original: Artifact | None = None
    ) -> list[type[Method]]:
        """Return the named methods and, for "auto", those that suit the budget and the target."""
        selected, costs = [], self.budget.costs
        lossy = {each.name for each in METHODS if each.cuts and not each.has_exact_savings}
        require_budget_for(self.names & lossy, self.budget)
        for method in METHODS:
            is_named, conflict = (
                method.name in self.names,
                method.conflict(runtime, self.uniform, original),
            )
            if is_named and conflict:
                raise SecateursError(conflict)
            is_offered = AUTO in self.names and not conflict
            # Without a budget, precisions are all there is to try, whatever the model.
            is_offered &= method.is_automatic(runtime, None if self.budget.is_empty else original)
            is_offered &= not (
                self.budget.is_empty and method.cuts and not method.has_exact_savings
            )
            is_offered &= not (self.has_criterion and method.cuts and method.name != Channels.name)
            is_wanted = is_named or (is_offered and method.saves & costs)
            if is_wanted and (method is Channels or not (method.cuts and self.only_channels)):
                selected.append(method)
        if self.budget.counted and not any(each.cuts for each in selected):
            raise SecateursError(
                f"{selected[0].name} changes neither MACs nor parameters. Add 'prune' or 'lowrank' "
                f"to {option_name('methods')}, or ask for a speed, a size or a drop."
            )
        if self.budget.is_empty and all(each.cuts for each in selected):
            raise SecateursError(
                "Without a budget, shrink looks for a faster precision, and these options allow "
                f"none on {runtime.target.runtime}. Give a budget, such as {option('speedup', 2)}."
            )
        # 4-bit kernels are slower than 8-bit ones, so beside those they can only save size.
        int4_is_idle = Int8 in selected and SIZE not in costs
        return [each for each in selected if not (each is Int4 and int4_is_idle)]

    @property
    def works_in_torch(self) -> bool:
        """Whether the budget and the named methods need no exported file."""
        needs_a_file = any(each.name in self.names and not each.cuts for each in METHODS)
        is_counted = self.budget.costs == self.budget.counted.keys()
        return (is_counted or isinstance(self.budget, WholeFrontier)) and not needs_a_file


def require_budget_for(lossy_methods: Collection[str], budget: Budget) -> None:
    if budget.is_empty and lossy_methods:
        raise SecateursError(
            f"'{min(lossy_methods)}' trades quality for speed or size, so it needs a budget. Give "
            f"one, such as {option('speedup', 2)}, {option('size_mb', 10)} or "
            f"{option('max_drop', 0.01)}."
        )


def applicable(
    methods: Sequence[type[Method]], analysis: Analysis, named: Collection[str] = ()
) -> list[type[Method]]:
    """Keep the methods that have something to work on. It is an error if none has."""
    obstacles = {each: each.obstacle(analysis) for each in methods}
    for method, obstacle in obstacles.items():
        if obstacle and method.reduces_input and method.name in named:
            raise SecateursError(f"The method '{method.name}' does not suit this model: {obstacle}")
    if all(obstacles.values()):
        raise SecateursError(f"The model has nothing to cut: {obstacles[methods[0]]}")
    return [each for each in methods if not obstacles[each]]
