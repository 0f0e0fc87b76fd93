"""Estimating a traced job's time, and using fewer examples so that it fits into `minutes`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from secateurs._api.forecast import Forecast
from secateurs._api.job import Options
from secateurs._audit.held_out import HeldOut
from secateurs._clock import Clock, in_words
from secateurs._data.spool import Spool
from secateurs._errors import SecateursError, option_name
from secateurs._fit.calibration import Calibration
from secateurs._methods.protocol import Method
from secateurs._methods.repair import with_fewer_examples
from secateurs._search.budget import SIZE, TIME, WholeFrontier
from secateurs._search.pace import Work

_FEWEST_EXAMPLES = 32
_FEWEST_FOR_REPORT = 128
_FOR_CUT, _FOR_REPORT = 0.75, 0.25  # shares of the time that is left after the original's build
# Of `explore`: the results and the repairs to leave time for, and its usual number of results.
_PLANNED_RESULTS, _PLANNED_REPAIRS, _USUAL_RESULTS = 6, 3, 10
_FEWEST_DRAFTS, _USUAL_DRAFTS = 2, 6
_OPTIMISM = 0.6  # A job is refused only if even this share of its forecast does not fit.
_TRAINING_STEP = 4 * 32  # in forward passes of one example


@dataclass(frozen=True)
class TimePlan:
    forecast: Forecast
    methods: Sequence[type[Method]]
    options: Options
    examples: int
    validation_examples: int
    report_examples: int

    @property
    def explores(self) -> bool:
        return isinstance(self.options.budget, WholeFrontier)

    @property
    def validated(self) -> int:
        return min(self.validation_examples, self.examples // 2)

    @property
    def quantizes(self) -> bool:
        return any(not each.cuts for each in self.methods)

    @property
    def setup(self) -> float:
        """Building the original, which is timed alone if no precision is timed beside it."""
        return self.forecast.first_build + self.forecast.timing * (not self.quantizes)

    def seconds(self) -> dict[Work, float]:
        known, examples = self.forecast, self.examples
        measuring = known.timing + self.validated * known.example
        measuring += known.compiling * any(each.name == "compile" for each in self.methods)
        reduced = known.build + measuring + known.quantization(examples) * self.quantizes
        training = self.options.training.steps * _TRAINING_STEP * known.example
        has_drafts = not {TIME, SIZE}.isdisjoint(self.options.budget.limited)
        return {
            Work.QUANTIZED: measuring + known.rewrite / 2,
            Work.DRAFT: (known.build * (1 + self.quantizes / 2) + known.timing) * has_drafts,
            Work.REDUCED: reduced,
            Work.REPAIRED: reduced + known.repair(examples) + training,
            Work.STATISTICS: known.statistics(examples),
            Work.REPORT: 1 + known.rewrite / 2 + 1.7 * self.report_examples * known.example,
        }

    def routes(self, repairs: int = 1, drafts: int = _FEWEST_DRAFTS) -> dict[str, float]:
        """Return the seconds from here to the end, by the kind of change that is needed."""
        each, known, routes = self.seconds(), self.forecast, {}
        start = self.setup + each[Work.REPORT]
        if self.quantizes:
            start += known.quantization(self.examples) + each[Work.QUANTIZED]
            routes["if quantizing is enough"] = start
        if self.options.budget.is_empty:
            return routes
        drafting = drafts * each[Work.DRAFT]
        if any(each.reduces_input for each in self.methods):
            start += 4 * min(self.validated, 48) * known.example
            routes["on fewer pixels or tokens"] = start + drafting + each[Work.REDUCED]
        if any(each.repairs for each in self.methods):
            cut = each[Work.STATISTICS] + drafting + repairs * each[Work.REPAIRED]
            routes["if weights are cut and repaired"] = start + cut
        return routes

    def in_words(self, clock: Clock, fits_blocks: bool) -> str:
        usual = self.routes(drafts=_USUAL_DRAFTS)
        routes = {how: in_words(clock.elapsed + each) for how, each in usual.items()}
        if self.explores:
            first, each = clock.elapsed + min(self.routes().values()), self.seconds()
            is_quick = any(x.reduces_input for x in self.methods) or not any(
                x.repairs for x in self.methods
            )
            later = each[Work.REPORT] + each[Work.REDUCED if is_quick else Work.REPAIRED]
            whole = min(clock.limit, first + (_USUAL_RESULTS - 1) * later)
            return (
                f"Estimated time: about {in_words(first)} for the first result, "
                f"{in_words(later)} for each later one, and {in_words(whole)} in all."
            )
        parts = [f"about {x} in all{f' {how}' * (len(routes) > 1)}" for how, x in routes.items()]
        spare = ", and a repair may use all of it" * (
            fits_blocks and any(x.repairs for x in self.methods)
        )
        limit = f" The limit is {in_words(clock.limit)}{spare}." * clock.is_limited
        return f"Estimated time: {'; '.join(parts)}.{limit}"

    def fitted(self, can_thin_report: bool) -> "TimePlan":
        """Lower the numbers of examples until the job fits its time, or raise if nothing would."""
        plan, clock = self, self.options.progress.clock
        results, repairs = (_PLANNED_RESULTS, _PLANNED_REPAIRS) if self.explores else (1, 1)
        if can_thin_report:
            affordable = (
                _FOR_REPORT
                * (clock.left - self.setup)
                / (1 + 0.7 * results)
                / self.forecast.example
            )
            plan = replace(
                plan,
                report_examples=min(plan.report_examples, max(int(affordable), _FEWEST_FOR_REPORT)),
            )
        smallest = replace(plan, examples=min(plan.examples, _FEWEST_EXAMPLES))
        # Drafts can be left out.
        drafts = _FEWEST_DRAFTS * smallest.seconds()[Work.DRAFT] * (not self.quantizes)
        first = min(smallest.routes().values()) - drafts
        if clock.elapsed + _OPTIMISM * first > 1.1 * clock.limit:
            raise SecateursError(
                f"{option_name('minutes')} is too short: even the first result would take "
                f"about {in_words(clock.elapsed + first)} here. Allow more time."
            )
        if max(smallest.routes(repairs).values()) > clock.left and len(plan.routes()) > 1:
            # There is no time for a repair, so the repair does not limit the number of examples.
            smallest = replace(smallest, methods=[x for x in self.methods if not x.repairs])

        def fits(examples: int) -> bool:
            return (
                max(replace(smallest, examples=examples).routes(repairs).values())
                <= _FOR_CUT * clock.left
            )

        examples = plan.examples
        while examples > smallest.examples and not fits(examples):
            examples = max(int(0.85 * examples), smallest.examples)
        return replace(plan, examples=examples)


def thinned(
    plan: TimePlan, calibration: Calibration, held_out: HeldOut
) -> tuple[Calibration, HeldOut]:
    """Leave out the examples that the plan has no time for."""
    notes, whole = [], calibration.count
    if plan.examples < whole:
        calibration = with_fewer_examples(calibration, plan.examples, plan.validated)
        notes.append(f"{calibration.count:,} of the {whole:,} calibration examples")
    if plan.report_examples < (whole := held_out.count):
        batches = Spool.of(
            islice(held_out.batches, 0, None, math.ceil(whole / plan.report_examples))
        )
        held_out = replace(held_out, batches=batches, count=sum(each.size for each in batches))
        notes.append(f"{held_out.count:,} of the {whole:,} held-out examples")
    if notes:
        note = f"To end within {option_name('minutes')}, only {' and '.join(notes)} were used."
        held_out = replace(held_out, notes=(*held_out.notes, note))
    return calibration, held_out
