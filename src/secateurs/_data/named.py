"""Reading arguments such as `recipes=`, which choose functions by name and give them options."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from secateurs._errors import SecateursError, require_integer, require_number

Named = dict[str, dict[str, Any]]


def read_named(given: Any, known: Mapping[str, Callable[..., Any]], kind: str) -> Named:
    """Validate a name, several names or `{name: options}`, and return the last of these forms.

    A name's options are the keyword-only parameters of its function in `known`.
    """
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    named = {}
    for name in given if is_several else () if given is None else [given]:
        if not (isinstance(name, str) and name in known):
            raise SecateursError(f"There is no {kind} {name!r}. Choose from {', '.join(known)}.")
        options = (given[name] or {}) if isinstance(given, Mapping) else {}
        parameters = inspect.signature(known[name]).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
        required = {key for key in defaults if defaults[key] is inspect.Parameter.empty}
        if not (isinstance(options, Mapping) and required <= options.keys() <= defaults.keys()):
            raise SecateursError(
                f"The {kind} '{name}' takes the options {list(defaults)}, but got {options!r}."
            )
        for option, value in options.items():
            if isinstance(defaults[option], int):
                require_integer(option, value, min(1, defaults[option]))
            elif option not in required:
                require_number(option, value, lambda number: number >= 0, "a number, at least 0")
        named[name] = dict(options)
    return named


def read_one(given: Any, known: Mapping[str, Callable[..., Any]], kind: str) -> tuple[str, dict]:
    """Like `read_named`, for at most one name. The name is empty if none was given."""
    if len(named := read_named(given, known, kind)) > 1:
        raise SecateursError(f"{kind} takes one name, but got {list(named)}.")
    return next(iter(named.items()), ("", {}))
