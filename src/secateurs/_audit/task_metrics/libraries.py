"""The metric libraries, which are an optional extra."""

from importlib import import_module
from typing import Any

from secateurs._errors import SecateursError, summarise


def import_library(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise SecateursError(
            f"This metric is computed with {module}, which could not be imported "
            f"({summarise(error)}). Install it with: pip install 'secateurs[metrics]'"
        ) from error
