"""The errors that a user can cause, how messages name options, and checks of plain arguments."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

# While a command runs: its flags, by the names of the Python arguments that they stand for.
_flags: ContextVar[Mapping[str, str] | None] = ContextVar("flags", default=None)


class SecateursError(Exception):
    """The model, data or options cannot be used. The message says why and what to do."""


class BudgetError(SecateursError):
    """No cut meets the budget. `best` is the `Result` that came closest."""

    def __init__(self, message: str, best: Any = None) -> None:
        super().__init__(message)
        self.best = best


@contextmanager
def command_line_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Make the messages that are built in this block name options as the running command does."""
    token = _flags.set(flags)
    try:
        yield
    finally:
        _flags.reset(token)


def option(name: str, value: Any = ...) -> str:
    """Spell an option for a message, as the user would type it.

    Call it when the message is needed, not at import: only then is the interface known.

    | Call                         | In Python         | On the command line |
    | `option("eval_data")`        | `eval_data=`      | `--eval-data`       |
    | `option("runtime", "torch")` | `runtime='torch'` | `--runtime torch`   |
    | `option("uniform", True)`    | `uniform=True`    | `--uniform`         |

    An option for which the running command has no flag keeps its Python spelling.
    """
    flag = (_flags.get() or {}).get(name)
    if flag is None:
        return f"{name}=" if value is ... else f"{name}={value!r}"
    if value is ... or value is True:
        return flag
    return f"{flag} {','.join(map(str, value)) if isinstance(value, tuple | list) else value}"


def option_name(name: str) -> str:
    """Spell an option as a noun in a sentence: `max_examples`, or `--max-examples`."""
    return (_flags.get() or {}).get(name, name)


def can_pass(name: str) -> bool:
    """Whether advice may name this option: always in Python, and in a command that has its flag."""
    flags = _flags.get()
    return flags is None or name in flags


def worded(*, python: str, command_line: str) -> str:
    """Choose between two wordings, for advice that differs by more than an option's spelling."""
    return python if _flags.get() is None else command_line


def require_number(name: str, value: Any, allowed: Callable[[float], bool], meaning: str) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and allowed(value)):
        raise SecateursError(
            f"{option_name(name)} must be {meaning}, but got {option(name, value)}."
        )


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


def no_data(what: str = "the images, texts or arrays that it will be given") -> SecateursError:
    return SecateursError(
        f"This model needs {option_name('data')}: a few hundred examples of {what}. They need no "
        "labels. Only a language model with a target that generates can do without."
    )
