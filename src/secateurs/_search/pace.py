"""Which steps of the search there is still time for, under `minutes`."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from secateurs._clock import Clock


class Work(Enum):
    QUANTIZED = auto()  # an uncut candidate in another precision, once the quantizer is calibrated
    DRAFT = auto()
    REDUCED = auto()  # a finished cut without a repair
    REPAIRED = auto()  # and one with it
    STATISTICS = auto()
    REPORT = auto()


class Pace:
    """Starts from a forecast of each kind of work, which its measured time then replaces."""

    def __init__(self, seconds: dict[Work, float], clock: Clock) -> None:
        self.clock, self._seconds = clock, dict.fromkeys(Work, 0.0) | seconds
        clock.reserved = self._seconds[Work.REDUCED] + self._seconds[Work.REPORT]

    def allows(self, *steps: Work) -> bool:
        """Whether these steps and a report would end in time."""
        return sum(self._seconds[each] for each in (*steps, Work.REPORT)) <= self.clock.left

    @contextmanager
    def timing(self, step: Work) -> Iterator[None]:
        start = self.clock.elapsed
        yield
        self._seconds[step] = 0 if step is Work.STATISTICS else self.clock.elapsed - start
