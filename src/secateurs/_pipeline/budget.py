"""What the user asks for."""

from dataclasses import asdict, dataclass
from math import inf
from typing import Any

from secateurs._errors import SecateursError, require_number
from secateurs._evaluate.figures import Figures
from secateurs._runtimes.timing import Timing


@dataclass(frozen=True)
class Budget:
    speedup: float | None
    latency_ms: float | None
    macs: float | None
    params: float | None
    size_mb: float | None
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
        if all(value is None for value in vars(self).values()):
            raise SecateursError(
                "There is no budget. Give at least one of speedup=2, latency_ms=5, macs=0.5, "
                "params=0.5, size_mb=10 and max_drop=0.01."
            )
        for name, value in vars(self).items():
            if value is not None:
                require_number(name, value, *allowed[name])

    @property
    def given(self) -> dict[str, float]:
        return {name: float(value) for name, value in asdict(self).items() if value is not None}

    @property
    def is_timed(self) -> bool:
        return self.speedup is not None or self.latency_ms is not None

    @property
    def is_measured(self) -> bool:
        return self.is_timed or self.size_mb is not None

    @property
    def is_counted(self) -> bool:
        return self.macs is not None or self.params is not None

    @property
    def is_open(self) -> bool:
        """Whether it asks for the fastest model within a drop, and for nothing else."""
        return self.given.keys() == {"max_drop"}

    def slack(self, size: int, timing: Timing | None) -> dict[str, float]:
        """The budget as a multiple of what was measured, by the allowance that steers it."""
        slack = {}
        if timing and self.is_timed:
            slack["time"] = min(
                timing.speedup / self.speedup if self.speedup else inf,
                (self.latency_ms or inf) / timing.latency_ms,
            )
        if self.size_mb is not None:
            slack["weight_bytes"] = self.size_mb * 1e6 / size
        return slack

    def misses(self, figures: Figures) -> dict[str, float]:
        """For each part that does not hold, the figure that was reached."""
        before, after = figures.original, figures.candidate
        reached: dict[str, Any] = {
            "speedup": figures.speedup,
            "latency_ms": after.latency_ms,
            "size_mb": after.size_mb,
            "macs": (after.macs or 0) / (before.macs or 1),
            "params": (after.params or 0) / (before.params or 1),
            # The drop is known only once the costs have been met.
            "max_drop": -inf if figures.drop is None else figures.drop,
        }
        return {
            name: reached[name]
            for name, asked in self.given.items()
            if (reached[name] < asked if name == "speedup" else reached[name] > asked)
        }

    def doubts(self, timing: Timing) -> list[str]:
        """A note if the timing's interval lies on both sides of the budget."""
        needed = max(
            self.speedup or 0, timing.speedup * timing.latency_ms / (self.latency_ms or inf)
        )
        low, high = timing.speedup_interval
        if not low < needed < high:
            return []
        return [
            "The budget lies inside the interval of the timing, so noise prevents a firm verdict. "
            "Time the result again with secateurs.measure when the machine is idle."
        ]

    def explain(self, misses: dict[str, float]) -> str:
        gaps = [
            f"{name}={self.given[name]:g} was asked, but the closest cut has "
            f"{name.removeprefix('max_')}={reached:.4g}"
            for name, reached in misses.items()
        ]
        return (
            f"The budget is out of reach: {'; '.join(gaps)}. That result is this error's `best`. "
            "Ask for less, allow more methods, or see with secateurs.inspect which channels are "
            "pinned."
        )
