"""Finding the fastest model that stays within `max_drop`."""

from dataclasses import dataclass

from secateurs._calibrate.statistics import Statistics
from secateurs._evaluate.drop import Drop
from secateurs._evaluate.figures import FrontierPoint
from secateurs._pipeline.choices import Allowance, Chooser, whole_choice
from secateurs._pipeline.job import Job
from secateurs._pipeline.outlook import layer_times
from secateurs._pipeline.precision import LEAST_SPEEDUP, Precision
from secateurs._pipeline.training import trained
from secateurs._pipeline.trial_data import Judge
from secateurs._pipeline.workshop import Candidate, finished

_MOST_CUTS = 6
_FIRST_SHARE = 0.7  # of the time
_CLOSE_ENOUGH = 1.1  # the ratio of a share that passed to one that failed


@dataclass(frozen=True)
class Point:
    figures: FrontierPoint
    drop: Drop
    candidate: Candidate | None  # kept only if it passed


def trace_frontier(
    job: Job,
    statistics: Statistics,
    choose: Chooser | None,
    precisions: list[Precision],
    judge: Judge,
) -> list[Point]:
    """Every candidate that was measured, the fastest first. The unchanged model always passes."""
    points: list[Point] = []

    def passes(candidate: Candidate) -> bool:
        drop, speedup = judge(candidate.deployment), candidate.timings[1].speedup
        job.progress.say(f"At {speedup:.2f}x, the drop in {drop.name} is {drop.drop:.3g}")
        # The deepest cut that seems to pass has probably been lucky, so cuts need a margin.
        margin = 0 if candidate.choice.is_whole else drop.standard_error or 0
        within = drop.drop + margin <= (job.budget.max_drop or 0)
        kept = (within and speedup > LEAST_SPEEDUP) or not candidate.methods
        figures = FrontierPoint(
            speedup=speedup,
            size_mb=candidate.deployment.size / 1e6,
            metric=drop.candidate,
            drop=drop.drop,
            methods=tuple(candidate.methods),
        )
        points.append(Point(figures, drop, candidate if kept else None))
        return within

    whole = whole_choice(job.analysis)
    passing = [each for each in precisions if passes(finished(job, statistics, each, whole))]
    base = max(passing or precisions[:1], key=lambda each: each.timings[1].speedup)
    if choose and base.recipe:
        choose.retime(layer_times(job, base))
    passed, failed, share, tried = 1.0, 0.0, _FIRST_SHARE, {tuple(whole.sizes)}
    while choose and len(tried) <= _MOST_CUTS and passed > failed * _CLOSE_ENOUGH:
        choice = choose(Allowance(time=share))
        if tuple(choice.sizes) in tried:
            break
        tried.add(tuple(choice.sizes))
        if passes(trained(job, statistics, finished(job, statistics, base, choice))):
            passed = choice.used.time
        else:
            failed = choice.used.time
        share = (passed * failed) ** 0.5 if failed else passed**2
    return sorted(points, key=lambda point: -(point.figures.speedup or 0))


def too_few_examples(points: list[Point], max_drop: float) -> list[str]:
    """A note if the search could not tell a drop of that size from none."""
    drop = min((each.drop for each in points), key=lambda drop: abs(drop.drop - max_drop))
    if drop.standard_error is None:
        return ["The metric gives one number, so the search could not tell noise from harm."]
    if 1.96 * drop.standard_error <= max_drop and drop.examples * max_drop >= 3:
        return []
    return [
        f"The search had {drop.examples:,} examples, too few to tell a drop of {max_drop:g} from "
        "none. With more in eval_data, it could be surer and cut deeper."
    ]
