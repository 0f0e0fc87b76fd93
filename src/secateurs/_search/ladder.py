"""The ladder: for each level of the costs, the config that is predicted to lose least.

A rung is an uncut model in some precision, whose loss is measured, and a cut, whose loss is
predicted. There are too many to list, so each is worked out when it is asked for.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from secateurs._data.fingerprint import fingerprint
from secateurs._errors import option, option_name
from secateurs._runtimes.protocol import Artifact
from secateurs._search.allocator import Allocation, Config, Problem, Shares, allocate
from secateurs._search.pace import Pace, Work
from secateurs._search.space import SearchSpace

# Losses are squared output errors.
HARMLESS = 1e-3  # A difference below this, an error of 3%, shows in no metric.
HARD_TO_BEAT = 4e-3  # A cut rarely loses less, so its statistics are not worth collecting.
WORTH_MORE_WORK = 0.25  # the log of a ratio of losses. A smaller gain is within predictions' error.
# Below this loss, an error of 32%, `auto` does not prune a large model. Up to there, pruned
# ResNets and ViTs have lost more than resized ones.
_SEVERE = 0.1
# Up to this factor, all predictions from the statistics are off alike. The rest is a mix's own.
_COMMON_ERROR = 2.5


@dataclass(frozen=True)
class Rung:
    precision: Config = field(default_factory=dict)
    cut: Allocation = field(default_factory=Allocation)

    @property
    def config(self) -> Config:
        return {**self.precision, **self.cut.config}

    @property
    def key(self) -> frozenset[tuple[str, int]]:
        return frozenset(self.config.items())

    @property
    def name(self) -> str:
        """A digest that is the same in every process."""
        return fingerprint(sorted(self.config.items()))[:12]

    @property
    def uncut(self) -> "Rung":
        return Rung(self.precision)

    @property
    def work(self) -> Work:
        """What it takes to finish it."""
        if self.cut.needs_repair:
            return Work.REPAIRED
        return Work.REDUCED if self.cut.config else Work.QUANTIZED

    def share(self, cost: str) -> float:
        """The predicted share of the uncut model's cost."""
        return self.cut.shares.get(cost, 1)


class Ladder:
    def __init__(self, space: SearchSpace, pace: Pace) -> None:
        self.space, self._pace = space, pace
        self.repairs = False  # whether it includes the methods that cut weights
        self.has_repaired, self._may_repair = False, space.can_repair
        self._errors: dict[frozenset[str], float] = {}  # by mix of methods: measured over predicted
        self._common_error = 1.0  # of the other mixes that cut weights
        self._why_no_repair: str | None = None
        self._problems: dict[bool, Problem] = {}
        self._cuts: dict[tuple, Allocation] = {}
        self._uncut: tuple[Artifact, float]

    @property
    def notes(self) -> list[str]:
        is_untried = self._why_no_repair and not self.has_repaired
        return [f"Cutting weights was not tried{self._why_no_repair}"] if is_untried else []

    @property
    def prefers_no_repair(self) -> bool:
        return self.space.is_large and not (self.space.wants_repair or self._pace.clock.is_limited)

    @property
    def problem(self) -> Problem:
        if self.repairs not in self._problems:
            self._problems[self.repairs] = self.space.problem(*self._uncut, self.repairs)
        return self._problems[self.repairs]

    def predict_times_from(self, uncut: Artifact, latency_ms: float) -> None:
        """Name the uncut model whose layers' times predict those of the cuts."""
        self._uncut = uncut, latency_ms
        self.start_over()

    def rung(self, uncut: Rung, shares: Shares) -> Rung:
        """Return the rung that keeps at most these shares of the uncut one's costs."""
        if all(share >= 1 for share in shares.values()):
            return uncut
        found, waiting = dict[frozenset[str], Allocation](), [frozenset[str]()]
        while waiting:
            if (
                key := (self.repairs, left_out := waiting.pop(), *shares.items())
            ) not in self._cuts:
                self._cuts[key] = allocate(self.problem, shares, left_out)
            found[left_out] = cut = self._cuts[key]
            waiting += {left_out | {name} for name in self._suspects(cut)} - found.keys()
        fitting = (each for each in found.values() if each.fits)
        return Rung(uncut.precision, min(fitting, key=self.loss, default=found[frozenset()]))

    def loss(self, cut: Allocation) -> float:
        """Predict what the cut adds to the uncut model's loss."""
        return cut.loss * self._errors.get(
            cut.methods, self._common_error if cut.needs_repair else 1
        )

    def accepts(self, rung: Rung) -> bool:
        """Check that the model can be cut so. If not, the ladder has other rungs from now on."""
        if not (is_accepted := self.space.accepts(rung.config)):
            self.start_over()
        return is_accepted

    def consider_repairs(self, rung: Rung, has_result: bool = True) -> bool:
        """Add the methods that cut weights if this rung, the best so far, loses too much.

        Return whether the ladder has changed. Without a result, it is added whatever the time.
        """
        loss = self.loss(rung.cut) if rung.cut.fits else math.inf
        if self.repairs or not self._may_repair or loss <= HARD_TO_BEAT:
            return False
        if not self._pace.allows(Work.STATISTICS, Work.DRAFT, Work.REPAIRED):
            self._why_no_repair = f", because {option_name('minutes')} left no time for it."
            self.repairs = not (has_result or rung.cut.fits)
        elif self.prefers_no_repair and loss <= _SEVERE:
            self._why_no_repair = (
                ": on a model of this size it takes several times as long, and seldom loses less. "
                f"To weigh it too, pass {option('methods', ('auto', 'prune'))}."
            )
        else:
            self.repairs, self._why_no_repair = True, None
        return self.repairs

    @contextmanager
    def without_repairs(self) -> Iterator[None]:
        before, self.repairs, self._may_repair = (self.repairs, self._may_repair), False, False
        yield
        self.repairs, self._may_repair = before

    def has(self, rung: Rung) -> bool:
        return self.repairs or not rung.cut.needs_repair

    def reweight(self, cut: Allocation, measured: float) -> None:
        """Correct the predictions by the loss that a finished cut has really added."""
        self.has_repaired |= cut.needs_repair
        if cut.loss > 0 and measured > 0:
            self._errors[cut.methods] = error = measured / cut.loss
            # Where a repair is quick, an untried mix gets the benefit of the doubt.
            if cut.needs_repair:
                self._common_error = min(error, _COMMON_ERROR if self.space.is_large else 1)

    def _suspects(self, cut: Allocation) -> frozenset[str]:
        """Return the methods without which the cut may lose less, whatever the solver says."""
        if not cut.fits:
            return frozenset()
        if self.loss(cut) > cut.loss * self._common_error:
            return cut.methods
        mixed = frozenset(name for name in cut.methods & cut.reductions if cut.losses[name])
        return mixed if len(mixed) > 1 else frozenset()  # The solver only adds their losses up.

    def start_over(self) -> None:
        self._problems.clear()
        self._cuts.clear()
