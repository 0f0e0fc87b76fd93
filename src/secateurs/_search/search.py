"""The search: each kind of budget is one way to climb the same ladder."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from secateurs._audit.drop import Drop
from secateurs._search.budget import MACS, SIZE, TIME
from secateurs._search.ladder import HARD_TO_BEAT, WORTH_MORE_WORK, Rung
from secateurs._search.locate import Outlook, locate
from secateurs._search.pace import Work
from secateurs._search.space import Candidate
from secateurs._search.trials import NOISE, Trial, Trials
from secateurs._search.within_drop import fastest_within_drop

_MOST_FINISHED = 4  # cuts. Each may take a repair, and the first usually meets the budget.


@dataclass(frozen=True)
class Found:
    ranked: list[Trial]  # those that may become the result, the best first
    drops: dict[Trial, Drop] = field(default_factory=dict)  # that steered the search
    before_cliff: Trial | None = None  # just short of the budget, and much less lossy


def search(trials: Trials, measure_drop: Callable[[Candidate], Drop]) -> Found:
    if trials.budget.wants_fastest:
        return Found(*fastest_within_drop(trials, measure_drop))
    if trials.budget.is_empty:
        return Found([_with_exact_savings(trials, nearly_lossless(trials))])
    first = _least_lossy(trials, uncut := uncut_rungs(trials))
    unrefined = (best := _or_without_repair(trials, uncut, first)).candidate
    trials.refine(best)
    if best is not first or best.candidate is not unrefined or trials.has_missed(best.rung):
        return Found([best])
    return Found([best], before_cliff=_before_cliff(trials, uncut, best))


def nearly_lossless(trials: Trials) -> Trial:
    """Return the fastest uncut model whose outputs hardly move."""
    tried = [*trials.precisions(TIME, trials.hardly_moves)]
    close = [each for each in (trials.original, *tried) if trials.hardly_moves(each)]
    return trials.start_from(max(close, key=_speedup))


def _speedup(trial: Trial) -> float:
    return trial.timing.speedup


def _with_exact_savings(trials: Trials, uncut: Trial) -> Trial:
    """Without a budget, the ladder has only cuts that change no output."""
    rung = trials.ladder.rung(uncut.rung, {MACS: 0})
    if not (rung.cut.config and trials.pace.allows(rung.work) and trials.ladder.accepts(rung)):
        return uncut
    cut = trials.finish(rung)
    return cut if cut.timing.speedup > uncut.timing.speedup and trials.hardly_moves(cut) else uncut


def uncut_rungs(trials: Trials) -> list[Rung]:
    """Measure the precisions that a cut for limits on the costs may start from."""
    limited = trials.budget.limited
    if TIME not in limited and SIZE not in limited:
        return [nearly_lossless(trials).rung]
    uncut = [Rung()]

    def is_enough(trial: Trial) -> bool:
        """Once the budget is missed, each layer in float is paid for with a deeper cut."""
        if not trials.has_missed(trial.rung):
            return False
        if trial.loss <= HARD_TO_BEAT:
            return True
        outlook = Outlook(trials, uncut)
        is_first = [x.precision.keys() for x in uncut].count(trial.rung.precision.keys()) == 1
        return not is_first and outlook.best(outlook.rungs()).uncut != trial.rung

    fastest = None
    for trial in trials.precisions(SIZE if SIZE in limited else TIME, is_enough):
        uncut.append(trial.rung)
        if (faster := max(fastest or trials.original, trial, key=_speedup)) is not fastest:
            fastest = trials.start_from(faster)
    if not fastest:
        trials.start_from(trials.original)
    return uncut


def _least_lossy(trials: Trials, uncut: list[Rung]) -> Trial:
    """Finish the best rung, and another if it misses the budget or loses more than predicted."""
    while True:
        rung, outlook = locate(trials, uncut), Outlook(trials, uncut)
        finished = {x.rung.key: x for x in trials if x.candidate and x.rung.uncut in uncut}
        rungs = [each.rung for each in finished.values() if trials.ladder.has(each.rung)]
        best = outlook.best([each for each in rungs if not trials.has_missed(each)] or rungs)
        if cuts := sum(bool(each.cut.config) for each in rungs):
            is_spent = cuts == _MOST_FINISHED or not trials.pace.allows(rung.work)
            if is_spent or outlook.load(rung) > 0:
                return finished[best.key]
        gain = outlook.regret(best) - outlook.regret(rung)
        if rung.key in finished or not (trials.has_missed(best) or gain > WORTH_MORE_WORK):
            return finished[best.key]
        trials.finish(rung)


def _or_without_repair(trials: Trials, uncut: list[Rung], repaired: Trial) -> Trial:
    """Return the best cut that leaves the weights whole, if it does less harm to the answers.

    The squared error flatters a repair, so it cannot decide between the two kinds.
    """
    if not (repaired.rung.cut.needs_repair and trials.pace.allows(Work.DRAFT, Work.REDUCED)):
        return repaired
    assert repaired.candidate is not None
    with trials.ladder.without_repairs():
        outlook = Outlook(trials, uncut)
        is_in_reach = outlook.load(outlook.best(outlook.rungs())) <= 0
        if not is_in_reach or (harm := trials.space.class_loss(repaired.candidate)) is None:
            return repaired
        rival = _least_lossy(trials, uncut)
    assert rival.candidate is not None
    if trials.has_missed(rival.rung):
        return repaired
    is_gentler = (trials.space.class_loss(rival.candidate) or 0) < harm
    return rival if is_gentler or trials.has_missed(repaired.rung) else repaired


def _before_cliff(trials: Trials, uncut: list[Rung], best: Trial) -> Trial | None:
    """Finish a rung that only just misses the budget, if it should lose much less than the best."""
    if trials.hardly_moves(best):
        return None
    outlook, near = Outlook(trials, uncut), 3 * NOISE
    rungs = [*(each.rung for each in trials), outlook.rung_at(best.rung.uncut, near)]
    rung = min((x for x in rungs if outlook.load(x) <= near), key=trials.loss, default=best.rung)
    # A repair is worth its time only for a far higher cliff than a resize is.
    height = WORTH_MORE_WORK * (4 if rung.work is Work.REPAIRED else 2)
    if not trials.loss(rung) * math.exp(height) < best.loss or outlook.load(rung) < -near:
        return None
    if (trial := trials.of(rung)) and trial.candidate:
        return trial
    can_finish = trials.pace.allows(rung.work, Work.REPORT) and trials.ladder.accepts(rung)
    return trials.finish(rung) if can_finish else None
