"""The last stage of `shrink` and `explore`: auditing a candidate, and making the result of it."""

import math
import warnings

from secateurs._api.job import Job
from secateurs._audit.costs.timed import timing_figures
from secateurs._audit.drop import Drop
from secateurs._errors import BudgetError, option, worded
from secateurs._report.figures import Figures, FrontierPoint, ModelFigures, merged
from secateurs._report.harm import is_ruinous
from secateurs._report.numbers import verdict_format
from secateurs._report.worst_group import with_group_budget, worst_group
from secateurs._search.budget import MACS, PARAMS, Budget
from secateurs._search.search import Found
from secateurs._search.trials import Trial, Trials
from secateurs._store.result import Result


def audited(job: Job, trials: Trials, trial: Trial) -> Figures:
    """Return all the figures of a finished trial."""
    assert trial.candidate is not None
    artifact, notes = trial.candidate.artifact, [*trial.candidate.artifact.notes]
    before, after = (
        ModelFigures(macs=counts[MACS], params=counts[PARAMS], size_mb=each.costs["size_mb"])
        for each in (trials.original, trial)
        for counts in [trials.space.counts(each.rung.config)]
    )
    if trials.budget.is_within_noise(trial.timing.candidate):
        notes.append(
            "The budget lies inside the interval of the timing, so noise prevents a firm "
            "verdict. Time the result again with secateurs.measure when the machine is idle."
        )
    timing = timing_figures(trial.timing, trials.runtime, artifact.workload)
    return merged(
        timing if trials.runtime.is_timed else Figures(),
        trial.candidate.figures,
        Figures(original=before, candidate=after, notes=(*notes,)),
        job.audit(trial.candidate),
    )


def best_result(job: Job, trials: Trials, found: Found) -> Result:
    """Return the best candidate that the report's examples confirm, or raise `BudgetError`."""
    budget, notes = job.options.budget, trials.all_notes()
    for trial in found.ranked:
        figures = audited(job, trials, trial)
        misses = budget.misses(trial.reached | {"max_drop": _drop(figures)})
        if not misses or trial is found.ranked[-1]:
            break
        notes.append(
            f"A candidate of {_gains(figures)} passed the search, but had a drop of "
            f"{misses['max_drop']:.3g} on the report's examples. So those took part in the choice."
        )
    if found.drops:
        searched = _frontier(found.drops, trial, figures, budget)
        figures = merged(figures, searched if figures.speedup else Figures(notes=searched.notes))
    if found.before_cliff:
        notes[:0] = _cliff_notes(audited(job, trials, found.before_cliff), figures, budget)
    if trial.rung.precision and trial.rung.cut.config and trials.runtime.target.runtime == "torch":
        uncut = trials.of(trial.rung.uncut)
        assert uncut is not None
        notes.append(
            f"The uncut model in {uncut.compression.quantization} is {uncut.timing.speedup:.2f}x "
            f"as fast, and the cut adds {trial.timing.speedup / uncut.timing.speedup:.2f}x to that."
        )
    asked = Figures(
        budget=budget.given,
        budget_met=not misses,
        ruinous=is_ruinous(figures) if budget.max_drop is None else None,
        notes=(*notes,),
    )
    assert trial.candidate is not None
    figures = with_group_budget(merged(figures, asked), budget.max_drop)
    result = job.result(trial.candidate, figures)
    if misses:
        advice = job.advice_on_size() if "size_mb" in misses else ""
        raise BudgetError(
            _explanation(budget, misses, "auto" in job.options.method_names) + advice, result
        )
    if not figures.budget_met:
        warnings.warn(figures.notes[-1], stacklevel=2)
    return result


def _gains(figures: Figures) -> str:
    size = f"{figures.candidate.size_mb:.3g} MB"
    return f"{figures.speedup:.2f}x at {size}" if figures.speedup else size


def _cliff_notes(looser: Figures, chosen: Figures, budget: Budget) -> list[str]:
    """Say what a budget that is just a little looser would lose, if that is clearly less."""
    if looser.drop is None or not chosen.drop_bounds or looser.drop >= chosen.drop_bounds[0]:
        return []
    metric = verdict_format(chosen)
    return [
        f"This budget lies just past a cliff: {_gains(looser)} would lose "
        f"{metric.with_unit(looser.drop)}, not {metric.amount(chosen.drop or 0)}."
    ]


def _frontier(drops: dict[Trial, Drop], chosen: Trial, figures: Figures, budget: Budget) -> Figures:
    points = [
        FrontierPoint(
            speedup=trial.timing.speedup,
            size_mb=trial.costs["size_mb"],
            metric=drop.candidate,
            drop=drop.drop,
            worst_group_drop=drop.worst_group,
            output_error=trial.loss**0.5,
            methods=trial.compression.methods,
            chosen=trial is chosen,
        )
        for trial, drop in sorted(drops.items(), key=lambda pair: -pair[0].timing.speedup)
    ]
    max_drop, notes = budget.max_drop or 0, []
    closest = min(drops.values(), key=lambda each: abs(each.drop - max_drop))
    if closest.standard_error is None:
        notes.append("The metric gives one number, so the search could not tell noise from harm.")
    elif 1.96 * closest.standard_error > max_drop or (
        closest.examples * max_drop < 3 and not figures.generation
    ):
        notes.append(
            f"The search had {closest.examples:,} examples, too few to tell a drop of "
            f"{max_drop:g} from none. With more held-out data, it could be surer."
        )
    if figures.metric_is_function and figures.drop == drops[chosen].drop != 0:
        notes.append(
            "The metric gave the search and the report the very same drop, so it seems to "
            "ignore its data and the random seed. This figure then steered the search, and is "
            "likely too good."
        )
    return Figures(frontier=tuple(points), notes=tuple(notes))


def _drop(figures: Figures) -> float:
    """Return the drop that decides `max_drop`. It is NaN where no number can be trusted."""
    if figures.drop is None or (
        figures.verdict == "fail" and figures.drop <= (figures.max_drop or 0)
    ):
        return math.nan
    drop = figures.drop
    if figures.expected_drop is not None and figures.verdict != "fail":
        drop = min(drop, figures.expected_drop)
    return max(drop, worst[1]) if (worst := worst_group(figures.subgroups)) else drop


def _explanation(budget: Budget, misses: dict[str, float], is_auto: bool) -> str:
    gaps = [
        f"{name}={budget.given[name]:g} was asked, but "
        + (
            f"the closest cut has {name.removeprefix('max_')}={reached:.4g}"
            if math.isfinite(reached)
            else "the closest cut's outputs are broken or cannot be measured, as its report says"
        )
        for name, reached in misses.items()
    ]
    best = worded(python=" That result is this error's `best`.", command_line="")
    inspect = worded(python="secateurs.inspect", command_line="`secateurs inspect`")
    more = "" if is_auto else f" allow more methods with {option('methods', 'auto')},"
    return (
        f"The budget is out of reach: {'; '.join(gaps)}.{best} Ask for less,{more} or see with "
        f"{inspect} which channels are pinned."
    )
