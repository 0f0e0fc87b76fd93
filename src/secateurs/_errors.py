"""The errors that a user can cause, and the checks of plain arguments that raise them."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any


class SecateursError(Exception):
    """The model, data or options cannot be used. The message says why and what to do."""


class BudgetError(SecateursError):
    """No cut meets the budget. `best` is the `Result` that came closest."""

    def __init__(self, message: str, best: Any = None) -> None:
        super().__init__(message)
        self.best = best


def require_number(name: str, value: Any, allowed: Callable[[float], bool], meaning: str) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and allowed(value)):
        raise SecateursError(f"{name} must be {meaning}, but got {name}={value!r}.")


def require_integer(name: str, value: Any, minimum: int) -> None:
    require_number(
        name,
        value,
        lambda number: isinstance(number, Integral) and number >= minimum,
        f"a whole number, at least {minimum}",
    )


def summarise(error: BaseException) -> str:
    """Another library's error in one line, to quote inside ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
