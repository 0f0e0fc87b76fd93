"""Each example's query, for the ranking metrics."""

from typing import Any

import numpy as np

from secateurs._errors import SecateursError


def read_queries(given: Any) -> np.ndarray | None:
    """Number the queries in the order in which they first appear. Any values may name them."""
    if given is None:
        return None
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list | tuple | range):
        raise SecateursError(
            "queries must be a list or an array with one value for each example, but got a "
            f"{type(given).__name__}."
        )
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(str(value), len(numbers)) for value in values], int)
