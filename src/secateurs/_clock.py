"""The time that a call has taken, and the time that it has left."""

import math
import time

from secateurs._errors import require_number


class Clock:
    def __init__(self, minutes: float | None = None, start: float | None = None) -> None:
        if minutes is not None:
            require_number("minutes", minutes, lambda number: number > 0, "a time above 0")
        self.limit = math.inf if minutes is None else 60.0 * minutes  # in seconds
        self.reserved = 0.0  # for the work that must follow the present stage
        self._start = time.monotonic() if start is None else start

    @property
    def is_limited(self) -> bool:
        return self.limit < math.inf

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.limit - self.elapsed

    @property
    def is_up(self) -> bool:
        """Whether a stage that can be cut short must now end."""
        return self.left < self.reserved


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
