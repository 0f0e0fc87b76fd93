"""The job of a model that is called: it is traced whole, and its methods cut that graph."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from torch import nn

from secateurs._api.extensions import Extensions
from secateurs._api.forecast import forecast
from secateurs._api.job import Options
from secateurs._api.time_plan import TimePlan, thinned
from secateurs._api.traced_audit import TracedAudit
from secateurs._api.traced_inputs import read_inputs
from secateurs._audit.drop import Drop, check_metric
from secateurs._data.batches import Batch, rebatched
from secateurs._data.devices import CPU, device_of, moved
from secateurs._data.fingerprint import fingerprint
from secateurs._data.models import throwaway
from secateurs._data.spool import Spool
from secateurs._errors import no_data
from secateurs._graph.surgery.token_tables import KeptVocabulary
from secateurs._methods.baseline import Baseline, build_original
from secateurs._methods.channels.method import Channels
from secateurs._methods.costs.latency_floor import warn_of_latency_floor
from secateurs._methods.quantize import Int4
from secateurs._methods.registry import MethodRequest, applicable
from secateurs._methods.traced_space import TracedSpace
from secateurs._methods.vocabulary.finishing import Finished, advice_on_size, with_vocabulary
from secateurs._methods.vocabulary.method import Vocabulary
from secateurs._methods.vocabulary.pieces import require_editable
from secateurs._papers.options import require_compatible
from secateurs._report.figures import Figures, merged
from secateurs._report.report import Report
from secateurs._runtimes.registry import open_runtime
from secateurs._runtimes.target import as_target
from secateurs._search.budget import TIME
from secateurs._search.pace import Pace, Work
from secateurs._search.space import Candidate
from secateurs._search.trials import Trials
from secateurs._store.result import Result
from secateurs._store.stages import cached_statistics
from secateurs._store.workdir import job_key, open_workdir
from secateurs._train.coordinator import Coordinator

_BATCHES_READ_AHEAD = 8


class TracedJob:
    report_examples: int | None = None

    def __init__(self, model: nn.Module, data: Any, options: Options) -> None:
        """Check the options before any work, and then read the model and the data."""
        self.options, self._home = (
            options,
            device_of(model) if isinstance(model, nn.Module) else CPU,
        )
        names, training = options.method_names, options.training
        self._request = MethodRequest(
            names, options.budget, options.uniform, training.has_gates, bool(training.criterion)
        )
        require_compatible(training, names, options.budget)
        self._runtime = open_runtime(as_target(options.target))
        selected = self._request.select(self._runtime)
        check_metric(options.metric)
        if data is None:
            raise no_data()
        self._extensions = Extensions(model, options)
        inputs = read_inputs(model, data, options, self._extensions, Channels in selected)
        self._analysis, self._calibration, self._held_out = inputs
        self._methods = applicable(selected, self._analysis, names)
        if Vocabulary in selected:
            require_editable(options.tokenizer)
        self._settings = {
            "methods": self._request,
            "protect": self._analysis.protected,
            "seed": options.seed,
        }

    def digest(self) -> str:
        options, held_out = self.options, self._held_out
        settings = {
            "target": vars(self._runtime.target),
            "training": options.training,
            "metric": held_out.metric,
        }
        key = job_key(self._analysis.model, self._calibration.batches, self._settings | settings)
        return fingerprint(
            [key, fingerprint(held_out.batches), held_out.subgroups, options.show_examples]
        )

    def start(self, report_examples: int | None = None) -> Coordinator:
        options, calibration, held_out = self.options, self._calibration, self._held_out
        known = forecast(self._analysis, calibration, self._runtime.target.runtime != "torch")
        counts = (
            calibration.count,
            sum(each.size for each in calibration.validation),
            held_out.count,
        )
        plan, clock = TimePlan(known, self._methods, options, *counts), options.progress.clock
        if clock.is_limited:
            plan = plan.fitted(can_thin_report=not (held_out.scoring or callable(held_out.metric)))
        plan = replace(plan, report_examples=report_examples or plan.report_examples)
        options.progress.tell(plan.in_words(clock, self._extensions.fits_blocks))
        self._calibration, self._held_out = thinned(plan, calibration, held_out)
        self._pace, self.report_examples = Pace(plan.seconds(), clock), plan.report_examples
        return self._extensions.start(
            self._analysis, self._calibration, self._held_out, self._settings
        )

    def trials(self) -> Trials:
        options, analysis, calibration = self.options, self._analysis, self._calibration
        budget, progress = options.budget, options.progress
        progress.say(f"Preparing the original for {self._runtime.target.runtime}")
        may_use_torch = options.target is None and self._request.works_in_torch
        held_out, has_texts = self._some_held_out(), options.tokenizer is not None
        runtime, original, notes = build_original(
            self._runtime, analysis, calibration, held_out, may_use_torch, has_texts
        )
        usable = applicable(self._request.select(runtime, original), analysis)
        timed = {
            "timed": original.workload.calls,
            "target": vars(replace(runtime.target, inputs=None)),
            "device": str(device_of(analysis.model)),
        }
        workdir = open_workdir(
            options.workdir, analysis.model, calibration.batches, self._settings | timed, progress
        )
        collect = partial(cached_statistics, workdir, self._extensions.collect_statistics)
        baseline = Baseline(
            analysis,
            calibration,
            runtime,
            original,
            self._pace.timing(Work.STATISTICS)(collect),
            progress,
            options.tokenizer,
            {each.name for each in usable if each is not Int4 or budget.given},
        )
        self._audit = TracedAudit(baseline, self._held_out, options)
        self._audit.require_measurable_drop()

        stages = self._extensions.stages(baseline, workdir)
        self._space = TracedSpace(
            [each(baseline, budget) for each in usable], baseline, budget, stages
        )
        trials = Trials(self._space, runtime, budget, self._pace, workdir, progress)
        if TIME in budget.limited and {each.name for each in usable} == {"prune"}:
            latency = self._space.latency(original, trials.original.timing.candidate.latency_ms)
            notes += warn_of_latency_floor(analysis, latency, budget, progress)
        self._extensions.before_the_search(self._space, trials)
        trials.notes += notes
        return trials

    def halve_batches(self) -> bool:
        calibration = self._calibration
        size = max(each.size for each in calibration.batches) // 2
        self.options.progress.tell("The GPU's memory is full, so batches are made smaller.")
        trains_on_less = self._extensions.halve_batches()
        if not (calibration.divisible and size):
            return trains_on_less

        def smaller(batches: Any) -> Any:
            is_kept = isinstance(batches, Spool)  # and not a metric function's own data
            return Spool.of(rebatched(batches, size)) if is_kept else batches

        batches, validation = smaller(calibration.batches), smaller(calibration.validation)
        self._calibration = replace(calibration, batches=batches, validation=validation)
        batches, for_search = smaller(self._held_out.batches), smaller(self._held_out.for_search)
        self._held_out = replace(self._held_out, batches=batches, for_search=for_search)
        return True

    def _some_held_out(self) -> Iterable[Batch]:
        """Return the held-out batches, or the first few if they can be read only once."""
        if not isinstance(batches := self._held_out.batches, Iterator):
            return batches
        first = [*islice(batches, _BATCHES_READ_AHEAD)]
        self._held_out = replace(self._held_out, batches=chain(first, batches))
        return first

    def drop(self, candidate: Candidate) -> Drop:
        return self._audit.drop(candidate.artifact, self._kept_tokens(candidate))

    def audit(self, candidate: Candidate) -> Figures:
        return self._audit.figures(candidate, self._kept_tokens(candidate))

    def _kept_tokens(self, candidate: Candidate) -> tuple[int, ...]:
        reductions = self._space.edit(candidate.config).reductions if candidate.config else ()
        return next((each.ids for each in reductions if isinstance(each, KeptVocabulary)), ())

    def result(self, candidate: Candidate, figures: Figures) -> Result:
        edit, repaired = self._space.edit(candidate.config), self._space.repaired(candidate.config)
        model, plan = (repaired.model, repaired.plan) if repaired else edit.applied()
        made = Finished(model, plan, candidate.artifact, self.options.tokenizer)
        made = with_vocabulary(made, self._space.baseline, edit, self._held_out.batches)
        report = Report(merged(figures, Figures(notes=made.notes)))
        model = made.model
        if device_of(model) != self._home:  # The search may go on with its own copy.
            model = moved(throwaway(model), self._home)
        return Result(model, made.plan, report, made.artifact, made.tokenizer)

    def advice_on_size(self) -> str:
        return "" if Vocabulary in self._methods else advice_on_size(self._analysis)
