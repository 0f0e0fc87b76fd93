"""The checks that run on request.

Each is a function of a `CheckContext`, and its keyword-only parameters are its options.
"""

from collections.abc import Callable
from typing import Any

from secateurs._audit.checks import jacobian, laca, lipschitz, noise, ood, universal
from secateurs._audit.checks.context import CheckContext, Inapplicable
from secateurs._data.isolation import seeded
from secateurs._data.named import Named, read_named
from secateurs._errors import SecateursError, option, require_number, summarise
from secateurs._progress import Progress
from secateurs._report.figures import CheckFigures, Figures

_CHECKS: dict[str, Callable[..., CheckFigures]] = {
    "ood": ood.ood,
    "laca": laca.laca,
    "noise": noise.noise,
    "universal": universal.universal,
    "jacobian": jacobian.jacobian,
    "lipschitz": lipschitz.lipschitz,
}


def read_checks(given: Any, has_ood_data: bool) -> Named:
    """Validate `checks=`, and return each check's options. `ood_data=` adds the check "ood"."""
    wanted = read_named(given or None, _CHECKS, "check")
    for name, options in wanted.items():
        if name in ("ood", "laca") and not has_ood_data:
            raise SecateursError(
                f"The check '{name}' needs out-of-distribution inputs. Pass {option('ood_data')}."
            )
        for key, value in options.items():
            require_number(key, value, lambda number: number > 0, "a number above 0")
    return {"ood": {}, **wanted} if has_ood_data else wanted


def run_checks(wanted: Named, context: CheckContext, progress: Progress) -> Figures:
    """Run the checks. One that does not apply or that fails leaves a note instead."""
    results, notes = {}, []
    for name, options in wanted.items():
        progress.say(f"Running the check '{name}'")
        try:
            with seeded(context.seed):
                results[name] = _CHECKS[name](context, **options)
        except Inapplicable as reason:
            notes.append(f"The check '{name}' was left out: {reason}.")
        except Exception as error:  # such as a model without a backward pass
            notes.append(f"The check '{name}' was left out: it failed with {summarise(error)}")
    return Figures(checks=results or None, notes=tuple(notes))
