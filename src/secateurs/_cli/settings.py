"""The budget and the target that the arguments give. Nothing here imports torch."""

from dataclasses import fields
from typing import Any

from secateurs._cli.arguments import Arguments
from secateurs._errors import SecateursError
from secateurs._runtimes.target import Target
from secateurs._search.budget import Budget

_DATA_FILES = "data", "eval_data", "ood_data"


def values_for(settings: type, given: Arguments) -> dict[str, Any]:
    """The arguments that are also fields of the dataclass `settings`."""
    names = {each.name for each in fields(settings)}
    return {name: value for name, value in vars(given).items() if name in names}


def target_of(given: Arguments) -> Target:
    return Target(**values_for(Target, given))


def budget_of(given: Arguments) -> Budget:
    return Budget(**values_for(Budget, given))


def require_valid(given: Arguments) -> None:
    """Find the usual slips before the seconds that it takes to import torch and load a model."""
    target_of(given)
    budget_of(given)
    for path in filter(None, map(vars(given).get, _DATA_FILES)):
        if not path.exists():
            raise SecateursError(f"There is no file or folder '{path}'.")
