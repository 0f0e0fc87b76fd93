"""Keeping a failure in a figure that the verdict does not need from losing the result."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from secateurs._errors import SecateursError, summarise
from secateurs._report.figures import Figures

_Arguments = ParamSpec("_Arguments")


def side_figures(
    subject: str,
) -> Callable[[Callable[_Arguments, Figures]], Callable[_Arguments, Figures]]:
    """Make a function return a note about `subject` if it fails. Bad input still raises."""

    def decorate(compute: Callable[_Arguments, Figures]) -> Callable[_Arguments, Figures]:
        @wraps(compute)
        def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Figures:
            try:
                return compute(*args, **kwargs)
            except SecateursError:
                raise
            except Exception as error:
                return Figures(notes=(f"The report has no {subject} ({summarise(error)}).",))

        return guarded

    return decorate
