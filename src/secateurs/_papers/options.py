"""Reading and checking the options for training and for the published methods."""

from dataclasses import dataclass
from typing import Any

from secateurs._data.named import Named, read_named, read_one
from secateurs._errors import SecateursError, option, option_name, require_integer
from secateurs._methods.registry import AUTO
from secateurs._papers.criteria import CRITERIA
from secateurs._papers.criteria.blend import blend
from secateurs._papers.recipes import RECIPES
from secateurs._papers.schedules import SCHEDULES
from secateurs._papers.weight_masks import MASKS
from secateurs._process_group import ProcessGroup
from secateurs._search.budget import Budget
from secateurs._train.data import TrainData
from secateurs._train.state import Augment, RecipeSpec, TrainConfig


def _without_options() -> None: ...


_CRITERIA = {**dict.fromkeys(CRITERIA, _without_options), "blend": blend, **MASKS}
_SCHEDULES = {"once": _without_options, "rounds": _without_options, **SCHEDULES}


@dataclass(frozen=True)
class TrainOptions:
    steps: int
    augment: Augment | None
    recipes: Named
    criterion: str  # empty for the default
    criterion_options: dict[str, Any]
    schedule: str
    schedule_options: dict[str, Any]

    @property
    def own_augment(self) -> bool:
        return callable(self.augment)

    @property
    def has_gates(self) -> bool:
        """Whether units are chosen while the whole model trains."""
        return self.schedule in SCHEDULES

    @property
    def gated_steps(self) -> int:
        """The steps before the cut, which are half of them, rounded up."""
        return (self.steps + 1) // 2

    def config(self, data: TrainData, seed: int, processes: ProcessGroup) -> TrainConfig:
        recipes = [RecipeSpec(name, RECIPES[name], each) for name, each in self.recipes.items()]
        return TrainConfig(data, self.steps, self.augment, recipes, seed, processes)


def read_criterion(given: Any) -> tuple[str, dict[str, Any]]:
    return read_one(given, _CRITERIA, "criterion")  # type: ignore[arg-type]


def read_train_options(
    steps: Any, augment: Any, recipes: Any, criterion: Any = None, schedule: Any = None
) -> TrainOptions:
    require_integer("steps", steps, 0)
    if not (augment is None or callable(augment) or (isinstance(augment, str) and augment == AUTO)):
        raise SecateursError(
            f"{option_name('augment')} must be a function of the inputs or '{AUTO}', but got "
            f"{augment!r}."
        )
    options = TrainOptions(
        steps,
        augment,
        read_named(recipes, RECIPES, "recipe"),
        *read_criterion(criterion),
        *read_one(schedule, _SCHEDULES, "schedule"),  # type: ignore[arg-type]
    )
    for name in ("augment", "recipes", "schedule"):
        if getattr(options, name) and not steps:
            raise SecateursError(
                f"{option(name)} is a way to train, so it needs {option_name('steps')} above 0."
            )
    return options


def require_compatible(options: TrainOptions, methods: frozenset[str], budget: Budget) -> None:
    criterion, schedule = options.criterion, options.schedule
    if criterion in MASKS:
        raise SecateursError(
            f"The criterion '{criterion}' zeroes single weights, which meets no budget of "
            "shrink's. Use it in prune."
        )
    if (criterion or options.has_gates) and methods.isdisjoint({"prune", AUTO}):
        raise SecateursError(
            f"'{criterion or schedule}' is a way to prune. Add 'prune' to methods."
        )
    if options.steps and methods.isdisjoint({"prune", "lowrank", AUTO}):
        raise SecateursError(
            f"{option('steps')} wins back what a cut lost. Add 'prune' or 'lowrank' to methods."
        )
    if options.has_gates and ("lowrank" in methods or budget.wants_fastest):
        raise SecateursError(
            f"The schedule '{schedule}' drives widths to a fixed budget. It takes neither "
            "'lowrank' nor max_drop alone."
        )
    if options.has_gates and criterion and schedule != "fade":
        raise SecateursError(f"The schedule '{schedule}' has a criterion of its own.")
