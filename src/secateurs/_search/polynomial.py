"""A cost as a polynomial in whole numbers, such as the widths of groups of channels."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array


@dataclass(frozen=True)
class Length:
    """The length of an axis: a fixed part, and so much for each unit of some groups."""

    fixed: float
    per_unit: tuple[tuple[int, float], ...] = ()  # (group, amount)


Term = tuple[float, Sequence[Length]]


class Cost:
    """A sum of terms, each a number times the lengths of some axes."""

    def __init__(self, terms: Iterable[Term], groups: int) -> None:
        terms = list(terms)
        numbers = {Length(1): 0}
        degree = max((len(lengths) for _, lengths in terms), default=0)
        self._factors = np.array([factor for factor, _ in terms], float)
        self._axes = np.zeros((len(terms), degree), int)
        for row, (_, lengths) in enumerate(terms):
            self._axes[row, : len(lengths)] = [numbers.setdefault(n, len(numbers)) for n in lengths]
        self._fixed = np.array([length.fixed for length in numbers], float)
        entries = [(row, *pair) for length, row in numbers.items() for pair in length.per_unit]
        rows, columns, amounts = np.array(entries, float).reshape(-1, 3).T
        shape = len(numbers), groups
        self._charged: dict[int, np.ndarray] = {}
        self._per_unit = csr_array((amounts, (rows.astype(int), columns.astype(int))), shape)

    def __call__(self, widths: np.ndarray) -> float:
        return float(self._factors @ self._lengths(widths).prod(1))

    def slopes(self, widths: np.ndarray) -> np.ndarray:
        """Return the derivative of the cost with respect to each charged width."""
        lengths = self._lengths(widths)
        by_axis = np.zeros(len(self._fixed))
        for column in range(lengths.shape[1]):
            others = self._factors * np.delete(lengths, column, 1).prod(1)
            by_axis += np.bincount(self._axes[:, column], others, len(by_axis))
        return by_axis @ self._per_unit

    def with_charges(self, charged: dict[int, np.ndarray]) -> "Cost":
        """Return the cost in which these variables count as `charged[variable][value]`."""
        changed = copy.copy(self)
        changed._charged = charged
        return changed

    def charged(self, group: int, widths: np.ndarray) -> np.ndarray:
        return self._charged[group][widths] if group in self._charged else widths

    def _lengths(self, widths: np.ndarray) -> np.ndarray:
        charged = widths.astype(float)
        for group, by_width in self._charged.items():
            charged[group] = by_width[widths[group]]
        return (self._fixed + self._per_unit @ charged)[self._axes]
