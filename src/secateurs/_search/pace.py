"""Fitting a search into `minutes`: which steps there is time for, and how many examples."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto

from secateurs._clock import Clock, in_words
from secateurs._errors import SecateursError, option, option_name
from secateurs._search.forecast import Forecast

_FEWEST_EXAMPLES = 32
_FEWEST_FOR_REPORT = 128
_FOR_CUT, _FOR_REPORT = 0.75, 0.25  # shares of the time that is left after the original's build
_USUAL_RESULTS = 9  # of `explore`, after the first
_OPTIMISM = 0.6  # A job is refused only if even this share of its forecast does not fit.
_TRAINING_STEP = 4 * 32  # in forward passes of one example


class Step(Enum):
    QUANTIZED = auto()  # an uncut candidate in another precision, once the quantizer is calibrated
    DRAFT = auto()
    ADAPTED = auto()  # a finished candidate without a repair
    REPAIRED = auto()  # and one with it
    STATISTICS = auto()
    REPORT = auto()


@dataclass(frozen=True)
class Job:
    """What is known of a job before its search."""

    forecast: Forecast
    examples: int
    validation_examples: int
    report_examples: int
    quantizes: bool
    adapts: bool
    repairs: int  # how many to plan for
    has_drafts: bool
    steps: int  # of training

    @property
    def validated(self) -> int:
        return min(self.validation_examples, self.examples // 2)

    def seconds(self) -> dict[Step, float]:
        known, examples = self.forecast, self.examples
        measuring = known.timing + self.validated * known.example
        quantizing = known.quantization(examples) * self.quantizes
        adapted = known.build + measuring + quantizing
        training = self.steps * _TRAINING_STEP * known.example
        return {
            Step.QUANTIZED: measuring + known.build / 2,
            Step.DRAFT: (known.build * (1 + self.quantizes / 2) + known.timing) * self.has_drafts,
            Step.ADAPTED: adapted,
            Step.REPAIRED: adapted + known.repair(examples) + training,
            Step.STATISTICS: known.statistics(examples),
            Step.REPORT: 1 + known.build / 2 + 1.7 * self.report_examples * known.example,
        }

    @property
    def setup(self) -> float:
        """Building and timing the original, whose export is checked at many sizes."""
        return 2 * self.forecast.build + self.forecast.timing

    def routes(self) -> dict[str, float]:
        """Return the seconds from here to the end, by the kind of change that is needed."""
        each, known, routes = self.seconds(), self.forecast, {}
        start = self.setup + each[Step.REPORT]
        if self.quantizes:
            start += known.quantization(self.examples) + each[Step.QUANTIZED]
            routes["if quantizing is enough"] = start
        if self.adapts:
            start += 4 * min(self.validated, 48) * known.example
            routes["on fewer pixels or tokens"] = start + 2 * each[Step.DRAFT] + each[Step.ADAPTED]
        if self.repairs:
            cut = each[Step.STATISTICS] + 2 * each[Step.DRAFT] + self.repairs * each[Step.REPAIRED]
            routes["if weights are cut and repaired"] = start + cut
        return routes


def estimate_in_words(job: Job, clock: Clock, fits_blocks: bool) -> str:
    routes = job.routes()
    if len(routes) == 1:
        parts = [f"about {in_words(clock.elapsed + min(routes.values()))} in all"]
    else:
        parts = [f"about {in_words(clock.elapsed + x)} in all {how}" for how, x in routes.items()]
    spare = ", and a repair may use all of it" * (fits_blocks and job.repairs > 0)
    limit = f" The limit is {in_words(clock.limit)}{spare}." * clock.is_limited
    return f"Estimated time: {'; '.join(parts)}.{limit}"


def exploring_in_words(job: Job, clock: Clock) -> str:
    each, first = job.seconds(), min(replace(job, repairs=min(job.repairs, 1)).routes().values())
    later = (
        each[Step.REPORT] + each[Step.ADAPTED if job.adapts or not job.repairs else Step.REPAIRED]
    )
    whole = min(clock.limit, clock.elapsed + first + _USUAL_RESULTS * later)
    return (
        f"Estimated time: about {in_words(clock.elapsed + first)} for the first result, "
        f"{in_words(later)} for each later one, and {in_words(whole)} in all."
    )


def fitted(job: Job, clock: Clock, can_thin_report: bool, results: int = 1) -> Job:
    """Lower the numbers of examples until the job fits its time, or raise if nothing would."""
    if not clock.is_limited:
        return job
    room, known = clock.left - job.setup, job.forecast
    if can_thin_report:
        affordable = int(_FOR_REPORT * room / (1 + 0.7 * results) / known.example)
        job = replace(
            job, report_examples=min(job.report_examples, max(affordable, _FEWEST_FOR_REPORT))
        )
    smallest = replace(job, examples=min(job.examples, _FEWEST_EXAMPLES))
    drafts = 2 * smallest.seconds()[Step.DRAFT] * (not job.quantizes)  # which can be left out
    first = min(replace(smallest, repairs=min(job.repairs, 1)).routes().values()) - drafts
    if clock.elapsed + _OPTIMISM * first > 1.1 * clock.limit:
        raise SecateursError(
            f"{option_name('minutes')} is too short: even the first result would take "
            f"about {in_words(clock.elapsed + first)} here. Allow more time."
        )
    if max(smallest.routes().values()) > clock.left and len(job.routes()) > 1:
        smallest = replace(smallest, repairs=0)  # No repair fits, so it sets no number.

    def fits(examples: int) -> bool:
        return max(replace(smallest, examples=examples).routes().values()) <= _FOR_CUT * clock.left

    examples = job.examples
    while examples > smallest.examples and not fits(examples):
        examples = max(int(0.85 * examples), smallest.examples)
    return replace(job, examples=examples)


class Pace:
    """Says whether there is time for some steps. A measured step replaces its forecast."""

    def __init__(self, job: Job, clock: Clock) -> None:
        self.clock, self.example_seconds = clock, job.forecast.example
        self._seconds = job.seconds()
        clock.reserved = self._seconds[Step.ADAPTED] + self._seconds[Step.REPORT]

    def allows(self, *steps: Step) -> bool:
        """Whether these steps and a report would end in time."""
        return sum(self._seconds[each] for each in (*steps, Step.REPORT)) <= self.clock.left

    @contextmanager
    def timing(self, step: Step) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[step] = 0 if step is Step.STATISTICS else time.monotonic() - start


def no_time_to_cut() -> str:
    return f"Cutting weights was not tried, because {option_name('minutes')} left no time for it."


def cut_not_tried() -> str:
    return (
        "Cutting weights was not tried: on a model of this size it takes several times as long, "
        f"and seldom loses less. To weigh it too, pass {option('methods', ('auto', 'prune'))}."
    )
