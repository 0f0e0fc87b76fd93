"""The second stage of `shrink` and `explore`: planning the time, and building the original."""

import math
from dataclasses import replace
from functools import partial
from itertools import islice
from os import PathLike

from secateurs._api.shrink_inputs import Inputs
from secateurs._costs.latency_floor import warn_of_latency_floor
from secateurs._data.spool import Spool
from secateurs._errors import option_name
from secateurs._methods.baseline import Baseline, build_original
from secateurs._methods.protocol import Method
from secateurs._methods.quantize import Int4
from secateurs._methods.registry import applicable
from secateurs._methods.repair import with_fewer_examples
from secateurs._search.allocator import Allocator
from secateurs._search.evaluator import Evaluator
from secateurs._search.forecast import forecast
from secateurs._search.pace import Job, Pace, Step, fitted
from secateurs._search.timings import Timer
from secateurs._search.validation import Validation
from secateurs._store.stages import cached_statistics
from secateurs._store.workdir import open_workdir

_MOST_PLANNED_REPAIRS = 3


def planned(
    inputs: Inputs, results: int = 1, report_examples: int | None = None
) -> tuple[Inputs, Job]:
    """Forecast the job, and leave out the examples that there is no time for."""
    analysis, calibration, held_out = inputs.analysis, inputs.calibration, inputs.held_out
    methods = applicable(inputs.request.select(inputs.runtime), analysis, inputs.request.names)
    whole = Job(
        forecast(analysis, calibration, exports=inputs.runtime.target.runtime != "torch"),
        calibration.count,
        sum(each.size for each in calibration.validation),
        held_out.count,
        quantizes=any(not each.cuts for each in methods),
        adapts=any(each.adapts for each in methods),
        repairs=any(map(_repairs, methods)) * min(results, _MOST_PLANNED_REPAIRS),
        has_drafts=inputs.request.budget.is_measured and results == 1,
        steps=inputs.extensions.steps,
    )
    can_thin = not (held_out.scoring or callable(held_out.metric))
    job = fitted(whole, inputs.progress.clock, can_thin, results)
    job, notes = replace(job, report_examples=report_examples or job.report_examples), []
    if job.examples < whole.examples:
        calibration = with_fewer_examples(calibration, job.examples, job.validated)
        notes.append(f"{calibration.count:,} of the {whole.examples:,} calibration examples")
    if job.report_examples < whole.report_examples:
        stride = math.ceil(whole.report_examples / job.report_examples)
        batches = Spool.of(islice(held_out.batches, 0, None, stride))
        held_out = replace(held_out, batches=batches, count=sum(each.size for each in batches))
        notes.append(f"{held_out.count:,} of the {whole.report_examples:,} held-out examples")
    if notes:
        note = f"To end within {option_name('minutes')}, only {' and '.join(notes)} were used."
        held_out = replace(held_out, notes=(*held_out.notes, note))
    return replace(inputs, calibration=calibration, held_out=held_out), job


def prepare_search(
    inputs: Inputs, job: Job, workdir: str | PathLike[str] | None
) -> tuple[Allocator, Evaluator, list[str]]:
    """Build the original, and refuse now what would fail later. Also return the report's notes."""
    analysis, calibration, request = inputs.analysis, inputs.calibration, inputs.request
    budget, extensions, shown = request.budget, inputs.extensions, inputs.progress
    shown.say(f"Preparing the original for {inputs.runtime.target.runtime}")
    may_use_torch = not inputs.has_target and request.works_in_torch
    runtime, original, notes = build_original(inputs.runtime, analysis, calibration, may_use_torch)
    usable = applicable(request.select(runtime, original), analysis)
    timed = {"timed": original.call, "target": vars(replace(runtime.target, inputs=None))}
    cache = open_workdir(
        workdir, analysis.model, calibration.batches, inputs.settings | timed, shown
    )
    pace = Pace(job, shown.clock)
    collect = pace.timing(Step.STATISTICS)(
        partial(cached_statistics, cache, extensions.collect_statistics)
    )
    wants_4_bits = Int4 in usable and bool(budget.given)
    baseline = Baseline(
        analysis, calibration, runtime, original, collect, shown, inputs.tokenizer, wants_4_bits
    )
    validation = Validation(baseline, inputs.held_out, budget.max_drop)
    validation.require_measurable_drop()
    timer = Timer(runtime, original, cache, shown)
    if budget.given and budget.is_timed and {each.name for each in usable} == {"prune"}:
        notes += warn_of_latency_floor(analysis, timer.latency(timer.original), budget, shown)

    is_asked_for = extensions.needs_a_cut or any(
        _repairs(x) and x.name in request.names for x in usable
    )
    allocator = Allocator([each(baseline, budget) for each in usable], baseline, is_asked_for)
    hooks = extensions.hooks(baseline, cache, budget)
    return allocator, Evaluator(baseline, budget, timer, validation, hooks, pace, shown), notes


def _repairs(method: type[Method]) -> bool:
    return method.cuts and not method.adapts
