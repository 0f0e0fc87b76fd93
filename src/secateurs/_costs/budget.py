"""The budget that the user asks for, and whether measured costs meet it."""

from dataclasses import asdict, dataclass
from math import inf

from secateurs._errors import SecateursError, require_number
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
    def wants_fastest(self) -> bool:
        """Whether it is `max_drop` alone, which asks for the fastest model within that drop."""
        return self.given.keys() == {"max_drop"}

    @property
    def counted(self) -> dict[str, float]:
        """The shares of MACs and parameters to keep."""
        return {name: share for name, share in self.given.items() if name in (MACS, PARAMS)}

    @property
    def costs(self) -> set[str]:
        """The costs that it asks to lower."""
        measured = {TIME: self.is_timed or self.wants_fastest, SIZE: self.size_mb is not None}
        return {name for name, is_limited in measured.items() if is_limited} | self.counted.keys()

    def slack(self, size: int, timing: Timing | None) -> dict[str, float]:
        """Divide each measured limit by what was measured. At 1 or more, that limit holds."""
        slack = {}
        if timing and self.is_timed:
            slack[TIME] = min(
                timing.speedup / self.speedup if self.speedup else inf,
                (self.latency_ms or inf) / timing.latency_ms,
            )
        if self.size_mb is not None:
            slack[SIZE] = self.size_mb * 1e6 / size
        return slack

    def misses(self, **reached: float) -> dict[str, float]:
        """Keep those of the figures, named as the budget's parts are, that miss their part."""
        return {
            name: reached[name]
            for name, asked in self.given.items()
            if name in reached
            and not (reached[name] >= asked if name == "speedup" else reached[name] <= asked)
        }

    def is_within_noise(self, timing: Timing) -> bool:
        """Whether the timing's interval lies on both sides of the budget."""
        by_latency = timing.speedup * timing.latency_ms / (self.latency_ms or inf)
        low, high = timing.speedup_interval
        return low < max(self.speedup or 0, by_latency) < high


class NoBudget(Budget):
    """For `explore`: time and size are both to be lowered, and neither is limited."""

    def __post_init__(self) -> None:
        pass

    @property
    def is_timed(self) -> bool:
        return True

    @property
    def costs(self) -> set[str]:
        return {TIME, SIZE}
