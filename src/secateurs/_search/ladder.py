"""The ladder: for each level of the costs, the config that is predicted to lose least.

A rung is an uncut model in some precision, whose loss is measured, and a cut, whose loss is
predicted. There are too many to list, so each is worked out when it is asked for.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from secateurs._errors import option, option_name
from secateurs._runtimes.protocol import Artifact
from secateurs._search.allocator import Allocation, Config, Problem, Shares, allocate
from secateurs._search.pace import Pace, Work
from secateurs._search.space import SearchSpace
from secateurs._store.fingerprint import fingerprint

# Losses are squared output errors.
HARMLESS = 1e-3  # A difference below this, an error of 3%, shows in no metric.
HARD_TO_BEAT = 4e-3  # A cut rarely loses less, so its statistics are not worth collecting.
SLIGHT = 0.02  # Outputs hardly move: at this error of 14%, classifiers lose under a point.
WORTH_MORE_WORK = 0.25  # the log of a ratio of losses. A smaller gain is within predictions' error.
# Below this loss, an error of 32%, `auto` does not prune a large model. Up to there, pruned
# ResNets and ViTs have lost more than resized ones.
_SEVERE = 0.1
# All predictions are off by about the same factor, up to this one. The rest is the method's own.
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
        if self.cut.repaired_methods:
            return Work.REPAIRED
        return Work.REDUCED if self.cut.config else Work.QUANTIZED

    def share(self, cost: str) -> float:
        """The predicted share of the uncut model's cost."""
        return self.cut.shares.get(cost, 1)


class Ladder:
    def __init__(self, space: SearchSpace, pace: Pace) -> None:
        self.space, self._pace = space, pace
        self.repairs = False  # whether it includes the methods that cut weights
        self.has_repaired = False
        self.weights: dict[str, float] = {}  # a factor on each method's predicted losses
        self._why_no_repair: str | None = None
        self._problems: dict[bool, Problem] = {}
        self._cuts: dict[tuple, Allocation] = {}
        self._uncut: tuple[Artifact, float]

    @property
    def notes(self) -> list[str]:
        is_untried = self._why_no_repair and not self.has_repaired
        return [f"Cutting weights was not tried{self._why_no_repair}"] if is_untried else []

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
        if (key := (self.repairs, *shares.items())) not in self._cuts:
            self._cuts[key] = allocate(self.problem, shares, self.weights)
        return Rung(uncut.precision, self._cuts[key])

    def accepts(self, rung: Rung) -> bool:
        """Check that the model can be cut so. If not, the ladder has other rungs from now on."""
        if not (is_accepted := self.space.accepts(rung.config)):
            self.start_over()
        return is_accepted

    def consider_repairs(self, rung: Rung, has_result: bool = True) -> bool:
        """Add the methods that cut weights if this rung, the best so far, loses too much.

        Return whether the ladder has changed. Without a result, it is added whatever the time.
        """
        loss = rung.cut.loss(self.weights) if rung.cut.fits else math.inf
        if self.repairs or not self.space.can_repair or loss <= HARD_TO_BEAT:
            return False
        if not self._pace.allows(Work.STATISTICS, Work.DRAFT, Work.REPAIRED):
            self._why_no_repair = f", because {option_name('minutes')} left no time for it."
            self.repairs = not (has_result or rung.cut.fits)
        elif self.space.prefers_no_repair and loss <= _SEVERE:
            self._why_no_repair = (
                ": on a model of this size it takes several times as long, and seldom loses less. "
                f"To weigh it too, pass {option('methods', ('auto', 'prune'))}."
            )
        else:
            self.repairs, self._why_no_repair = True, None
        return self.repairs

    def reweight(self, cut: Allocation, measured: float) -> None:
        """Correct the predictions by the loss that a finished cut has really added."""
        wrong = cut.repaired_methods or cut.losses.keys()
        known = cut.loss(self.weights | dict.fromkeys(wrong, 0))
        predicted = cut.loss(self.weights) - known
        self.has_repaired |= bool(cut.repaired_methods)
        if predicted <= 0 or not known < measured < math.inf:
            return
        error = (measured - known) / predicted
        factors = dict.fromkeys(wrong, error)
        if cut.repaired_methods:
            common = float(np.clip(error, 1 / _COMMON_ERROR, _COMMON_ERROR))
            others = {each.method for each in self.problem.variables} - cut.reductions
            factors = dict.fromkeys(others, common) | factors
        self.weights |= {name: self.weights.get(name, 1) * x for name, x in factors.items()}
        self._cuts.clear()

    def start_over(self) -> None:
        self._problems.clear()
        self._cuts.clear()
