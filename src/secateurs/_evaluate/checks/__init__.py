"""The checks that run on request. Each is a function of the setting, with keywords as options."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from secateurs._data.isolation import seeded
from secateurs._errors import SecateursError, option, require_number, summarise
from secateurs._evaluate.checks import jacobian, laca, lipschitz, noise, ood, universal
from secateurs._evaluate.checks.setting import Inapplicable, Setting
from secateurs._evaluate.figures import CheckFigures, Figures
from secateurs._progress import Progress

_CHECKS: dict[str, Callable[..., CheckFigures]] = {
    "ood": ood.ood,
    "laca": laca.laca,
    "noise": noise.noise,
    "universal": universal.universal,
    "jacobian": jacobian.jacobian,
    "lipschitz": lipschitz.lipschitz,
}

Wanted = dict[str, dict[str, float]]


def read_checks(given: Any, has_ood_data: bool) -> Wanted:
    given = [given] if isinstance(given, str) else given or ()
    if not isinstance(given, Iterable):
        raise SecateursError(f"checks must be a list of names, but got {given!r}.")
    wanted: Wanted = {"ood": {}} if has_ood_data else {}
    for name in given:
        if not (isinstance(name, str) and name in _CHECKS):
            raise SecateursError(f"There is no check {name!r}. Choose from {', '.join(_CHECKS)}.")
        if name in ("ood", "laca") and not has_ood_data:
            raise SecateursError(
                f"The check '{name}' needs unfamiliar inputs. Pass {option('ood_data')}."
            )
        options = (given[name] or {}) if isinstance(given, Mapping) else {}
        known = list(inspect.signature(_CHECKS[name]).parameters)[1:]
        if not (isinstance(options, Mapping) and options.keys() <= set(known)):
            raise SecateursError(
                f"The check '{name}' takes the options {known}, but got {options!r}."
            )
        for key, value in options.items():
            require_number(key, value, lambda number: number > 0, "a number above 0")
        wanted[name] = dict(options)
    return wanted


def run_checks(wanted: Wanted, setting: Setting, progress: Progress) -> Figures:
    results, notes = {}, []
    for name, options in wanted.items():
        progress.say(f"Running the check '{name}'")
        try:
            with seeded(setting.seed):
                results[name] = _CHECKS[name](setting, **options)
        except Inapplicable as reason:
            notes.append(f"The check '{name}' was left out: {reason}.")
        except RuntimeError as error:
            # Such as a model that takes no hooks, or has no backward pass.
            notes.append(f"The check '{name}' was left out: it failed with {summarise(error)}")
    return Figures(checks=results or None, notes=tuple(notes))
