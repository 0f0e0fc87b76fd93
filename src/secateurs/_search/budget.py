"""The budget that the user asks for, and whether measured costs meet it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import inf
from typing import TYPE_CHECKING

from secateurs._errors import require_number

if TYPE_CHECKING:  # It imports SciPy, for which a wrong flag should not wait.
    from secateurs._runtimes.timing import Timing

# The costs that a budget can limit. The first two are measured, and the others are counted.
TIME, SIZE, MACS, PARAMS = "time", "size", "macs", "params"


@dataclass(frozen=True)
class Budget:
    speedup: float | None = None
    latency_ms: float | None = None
    macs: float | None = None
    params: float | None = None
    size_mb: float | None = None
    max_drop: float | None = None

    def __post_init__(self) -> None:
        share = (lambda x: 0 < x <= 1, "the share to keep, above 0 and at most 1")
        allowed = {
            "speedup": (lambda x: x > 1, "above 1 (2 means twice as fast)"),
            "latency_ms": (lambda x: x > 0, "a time above 0"),
            "macs": share,
            "params": share,
            "size_mb": (lambda x: x > 0, "a size above 0"),
            "max_drop": (lambda x: x >= 0, "0 or more, in the metric's units (0.01 is a point)"),
        }
        for name, value in vars(self).items():
            if value is not None:
                require_number(name, value, *allowed[name])

    @property
    def given(self) -> dict[str, float]:
        return {name: float(value) for name, value in asdict(self).items() if value is not None}

    @property
    def is_empty(self) -> bool:
        """Whether there is no budget, which asks for the speed that costs next to nothing."""
        return not self.given

    @property
    def wants_fastest(self) -> bool:
        """Whether it is `max_drop` alone, which asks for the fastest model within that drop."""
        return self.given.keys() == {"max_drop"}

    @property
    def counted(self) -> dict[str, float]:
        """The shares of MACs and parameters to keep."""
        return {name: share for name, share in self.given.items() if name in (MACS, PARAMS)}

    @property
    def limited(self) -> list[str]:
        """The costs that it puts a limit on."""
        measured = {TIME: self.speedup or self.latency_ms, SIZE: self.size_mb}
        return [*(name for name, limit in measured.items() if limit), *self.counted]

    @property
    def costs(self) -> set[str]:
        """The costs that it asks to lower."""
        return {*self.limited} or {TIME}

    @property
    def is_timed(self) -> bool:
        """Whether the cut is chosen by measured time."""
        return TIME in self.costs and not self.is_empty

    def time_load(self, timing: "Timing") -> float:
        """Divide the measured time by the most that is allowed."""
        by_speedup = (self.speedup or 0) / timing.speedup
        return max(by_speedup, timing.latency_ms / (self.latency_ms or inf))

    def misses(self, reached: Mapping[str, float]) -> dict[str, float]:
        """Keep those of the figures, named as the budget's parts are, that miss their part."""
        return {
            name: reached[name]
            for name, asked in self.given.items()
            if name in reached
            and not (reached[name] >= asked if name == "speedup" else reached[name] <= asked)
        }

    def is_within_noise(self, timing: "Timing") -> bool:
        """Whether the timing's interval lies on both sides of the budget."""
        low, high = timing.speedup_interval
        return low < self.time_load(timing) * timing.speedup < high


class WholeFrontier(Budget):
    """For `explore`: time and size are both to be lowered, and neither is limited."""

    @property
    def is_empty(self) -> bool:
        return False

    @property
    def costs(self) -> set[str]:
        return {TIME, SIZE}
