"""Labels for single channels, and the union-find that joins those which must go together."""

import copy
from dataclasses import dataclass

import numpy as np

# One label for each index of an axis. `None` stands for an axis whose size is fixed.
Labels = np.ndarray
Axis = Labels | None

FREE = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Pin:
    """Why some channels stay whole."""

    reason: str
    source: str = ""


class Links:
    """A union-find of labels. Each set has its earliest pin, and a preference for being cut."""

    def __init__(self) -> None:
        self.count = 0
        self.pins: list[Pin] = []
        self._parent = np.empty(0, np.int64)
        self._pin = np.empty(0, np.int64)
        self._preference = np.empty(0, np.int64)

    def copy(self) -> "Links":
        duplicate = copy.copy(self)
        vars(duplicate).update({name: copy.copy(value) for name, value in vars(self).items()})
        return duplicate

    def fresh(self, length: int, preference: int = 0) -> Labels:
        labels = np.arange(self.count, self.count + length)
        self.count += length
        if self.count > len(self._parent):
            self._parent, self._pin, self._preference = (
                np.resize(array, 2 * self.count)
                for array in (self._parent, self._pin, self._preference)
            )
        self._parent[labels], self._pin[labels], self._preference[labels] = labels, FREE, preference
        return labels

    def roots(self, labels: Labels) -> Labels:
        roots = self._parent[labels]
        while not np.array_equal(above := self._parent[roots], roots):
            higher = self._parent[above]
            self._parent[roots] = higher
            roots = higher
        self._parent[labels] = roots
        return roots

    def join(self, first: Labels, second: Labels) -> None:
        """Join labels index by index. The arrays broadcast."""
        if first is second:
            return
        first, second = (array.ravel() for array in np.broadcast_arrays(first, second))
        while True:
            first, second = self.roots(first), self.roots(second)
            apart = first != second
            if not apart.any():
                return
            first, second = np.minimum(first, second)[apart], np.maximum(first, second)[apart]
            # Where a root gets several parents only one holds; the next round joins the rest.
            np.minimum.at(self._parent, second, first)
            merged = self.roots(second)
            np.minimum.at(self._pin, merged, self._pin[second])
            np.maximum.at(self._preference, merged, self._preference[second])

    def pin(self, labels: Labels, pin: Pin | int) -> None:
        if isinstance(pin, Pin):
            self.pins.append(pin)
        roots = self.roots(labels)
        number = len(self.pins) - 1 if isinstance(pin, Pin) else pin
        self._pin[roots] = np.minimum(self._pin[roots], number)

    def pin_numbers(self, labels: Labels) -> np.ndarray:
        """Return each label's index in `pins`, or `FREE`."""
        return self._pin[self.roots(labels)]

    def prefer(self, labels: Labels) -> None:
        self._preference[self.roots(labels)] = 1

    def preference(self, labels: Labels) -> int:
        return int(self._preference[self.roots(labels)].min())
