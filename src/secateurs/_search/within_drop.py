"""`max_drop` alone: narrowing down the fastest rung whose metric falls by no more than that."""

import math
from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from secateurs._audit.drop import Drop
from secateurs._errors import option_name
from secateurs._search.budget import TIME
from secateurs._search.ladder import WORTH_MORE_WORK, Rung
from secateurs._search.space import Candidate
from secateurs._search.trials import NOISE, Trial, Trials

FIRST_SHARE = 0.7  # of the time, for a first cut. Most models lose about a point near there.
_MOST_CUTS = 6  # Each may take a repair, and six halve the range down to the noise of a timing.


def fastest_within_drop(
    trials: Trials, measure: Callable[[Candidate], Drop]
) -> tuple[list[Trial], dict[Trial, Drop]]:
    """Return the trials that pass, the fastest first and the original last, and all the drops."""
    limit, drops = trials.budget.max_drop or 0, dict[Trial, Drop]()

    def judge(trial: Trial) -> None:
        assert trial.candidate is not None
        drops[trial] = drop = measure(trial.candidate)
        speedup = trial.timing.speedup
        trials.progress.tell(f"At {speedup:.2f}x, the drop in {drop.name} is {drop.drop:.3g}")

    def passes(trial: Trial) -> bool:
        # The deepest cut that seems to pass has probably been lucky, so cuts need a margin.
        drop = drops[trial]
        return (
            max(_cautious(drop) if trial.rung.cut.config else drop.drop, drop.worst_group) <= limit
        )

    def ranked() -> list[Trial]:
        passing = [each for each in drops if passes(each) and trials.saves_anything(each)]
        faster = [each for each in passing if each is not trials.original]
        return [*sorted(faster, key=lambda each: -each.timing.speedup), trials.original]

    judge(trials.original)
    for trial in trials.precisions(TIME, lambda trial: _cautious(drops[trial]) <= limit):
        judge(trial)
    uncut = trials.start_from(ranked()[0]).rung
    trials.ladder.consider_repairs(trials.ladder.rung(uncut, {TIME: FIRST_SHARE}))
    cuts: list[Trial] = []
    while len(cuts) < _MOST_CUTS:
        passed, failed = [x for x in cuts if passes(x)], [x for x in cuts if not passes(x)]
        rung = _next_rung(trials, uncut, passed, failed, _allowed_loss(drops, limit))
        if rung is None:
            break
        if not trials.pace.allows(rung.work):
            trials.notes.append(f"The search ended early, to stay within {option_name('minutes')}.")
            break
        if trials.ladder.accepts(rung):
            cuts.append(trials.finish(rung, refines=True))  # Only then does its drop count.
            judge(cuts[-1])
    return ranked(), drops


def _cautious(drop: Drop) -> float:
    """Add a standard error. The expected drop's is so small that two cost little speed."""
    errors = 1 + drop.is_expected
    return max(drop.drop + errors * (drop.standard_error or 0), drop.worst_group)


def _allowed_loss(drops: dict[Trial, Drop], limit: float) -> float | None:
    """The drop grows about as the loss does. Scale from the trial that is nearest to the limit."""
    known = [(_cautious(drop), x.loss) for x, drop in drops.items() if 0 < x.loss < math.inf]
    known = [(drop, loss) for drop, loss in known if 0 < drop < math.inf]
    if not (known and limit):
        return None
    drop, loss = min(known, key=lambda pair: abs(math.log(pair[0] / limit)))
    return loss * limit / drop


def _next_rung(
    trials: Trials, uncut: Rung, passed: list[Trial], failed: list[Trial], allowed: float | None
) -> Rung | None:
    """Return an untried rung between those that have passed and those that have failed."""

    def rung_at(share: float) -> Rung:
        return trials.ladder.rung(uncut, {TIME: share})

    def still_counts(trial: Trial) -> bool:
        """Once the predictions are corrected, another mix of methods may be far better there."""
        other = rung_at(trial.rung.share(TIME) * (1 + NOISE))
        return (
            trials.loss(other) * math.exp(2 * WORTH_MORE_WORK) > trial.loss
            or trials.of(other) is not None
        )

    high = min((each.rung.share(TIME) for each in passed), default=1)
    lows = [x.rung.share(TIME) for x in failed if x.rung.share(TIME) < high and still_counts(x)]
    # Until a cut has failed, a step goes at most twice as far as a plain doubling would.
    low = max(lows, default=min(high, FIRST_SHARE) ** 3)
    steps = int(math.log(high / low) / (2 * NOISE))  # Closer rungs cannot be told apart by timing.
    shares = np.geomspace(high, low, steps + 1)[1:-1].tolist()
    place = len(shares) // 2 if lows else len(shares) // 3
    if allowed is not None:
        place = bisect_left(shares, True, key=lambda x: trials.loss(rung_at(x)) > allowed) - 1
        if place < 0 and not failed:
            return None
    nearest_first = sorted(range(len(shares)), key=lambda n: abs(n - place))
    rungs = (rung_at(shares[n]) for n in nearest_first)
    fresh = (
        x
        for x in rungs
        if x.cut.config and not trials.of(x) and max(lows, default=0) < x.share(TIME) < high
    )
    return next(fresh, None)
