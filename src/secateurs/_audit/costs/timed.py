"""What each of two models costs: counted, and timed side by side."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from secateurs._audit.costs.counts import module_counts
from secateurs._audit.costs.layers import layer_figures
from secateurs._audit.own_metric import function_name
from secateurs._audit.subjects import Subject
from secateurs._data.calls import Call
from secateurs._data.devices import torch_threads
from secateurs._data.models import count_parameters
from secateurs._graph.surgery.apply import plain
from secateurs._report.figures import Figures, ModelFigures, TargetFigures, merged
from secateurs._runtimes.protocol import ExportError, FileModule, Runtime
from secateurs._runtimes.registry import default_target, open_runtime
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import SHORT, TimingPair, time_briefly, time_side_by_side
from secateurs._runtimes.turns import Opener, Run
from secateurs._runtimes.workload import Workload

BUSY = (
    "Other programs were using the CPU during the timing, so these times may not hold on an idle "
    "machine. Time the result again with secateurs.measure."
)


def counted(model: nn.Module, call: Call) -> ModelFigures:
    """Count the parameters, and the multiply-adds for one example of the call."""
    return ModelFigures(params=count_parameters(model), macs=count_macs(model, call))


def count_macs(model: nn.Module, call: Call) -> int:
    macs = module_counts(plain(model), call).macs
    assert macs is not None, "a model that has been recorded can be counted"
    return round(macs / call.size)


def timing_figures(timing: TimingPair, runtime: Runtime, workload: Workload) -> Figures:
    target, machine = runtime.target, runtime.machine
    before, after = (
        ModelFigures(
            latency_ms=each.latency_ms, p95_ms=each.p95_ms, first_call_ms=each.first_call_ms
        )
        for each in (timing.original, timing.candidate)
    )
    if target.new_tokens:  # The ratio is a median over paired rounds, and the original's follows.
        before, after = (
            ModelFigures(latency_ms=ms, tokens_per_second=1e3 / ms)
            for ms in (timing.candidate.latency_ms * timing.speedup, timing.candidate.latency_ms)
        )
    return Figures(
        original=before,
        candidate=after,
        speedup=timing.speedup,
        speedup_interval=timing.candidate.speedup_interval,
        target=TargetFigures(
            runtime=target.runtime,
            device=str(target.device),
            batch_size=workload.calls[0].size,
            threads=machine.threads,
            inputs=None if target.new_tokens else workload.describe(),
            function=function_name(target.function, "function") if target.function else None,
            cpu=machine.cpu,
            cpu_features=machine.cpu_features,
            gpu=machine.gpu,
            predicted=machine.is_remote or None,
            prompt_tokens=target.new_tokens and target.prompt_tokens,
            new_tokens=target.new_tokens,
        ),
        notes=(BUSY,) * timing.was_busy + runtime.timing_notes,
    )


def audit_costs(
    subjects: Sequence[Subject], call: Call, target: Target | None, seconds: float
) -> Figures:
    """Count and time both. Without a target, timing takes about `seconds`, in torch if possible."""
    original, candidate = subjects
    figures = Figures(original=_counts(original, call), candidate=_counts(candidate, call))
    are_modules = not (original.is_file or candidate.is_file)
    with torch_threads(target.threads if target else None):
        if are_modules and original.placement == candidate.placement:
            layers = layer_figures(original.module, candidate.module, original.adapted(call))
            figures = replace(figures, layers=layers)
        if are_modules and target is None:
            device, threads = str(original.placement[0]), torch.get_num_threads()
            runtime = open_runtime(Target(runtime="torch", device=device, threads=threads))
            openers = [partial(_in_place, each.module, each.adapted(call)) for each in subjects]
            timing = TimingPair(*time_briefly(openers, seconds))
            return merged(figures, timing_figures(timing, runtime, Workload([call])))
        runtime = open_runtime(target or default_target(each.module for each in subjects))
        try:
            (first, before), (second, after) = (_opener(each, call, runtime) for each in subjects)
        except ExportError as error:
            if target is not None:
                raise
            return merged(
                figures, Figures(notes=(f"{error} So it was not timed beside the file.",))
            )
        both = [first, second]
        timings = time_side_by_side(both, SHORT) if target else time_briefly(both, seconds)
        timing = TimingPair(*timings)
    return merged(
        figures,
        Figures(original=before, candidate=after),
        timing_figures(timing, runtime, Workload([call])),
    )


def _counts(subject: Subject, call: Call) -> ModelFigures:
    if isinstance(subject.module, FileModule):
        return ModelFigures(**subject.module.counts(subject.adapted(call)))
    counts = module_counts(subject.module, subject.adapted(call))
    return replace(counts, macs=counts.macs and round(counts.macs / call.size))


def _opener(subject: Subject, call: Call, runtime: Runtime) -> tuple[Opener, ModelFigures]:
    """A module is built on the runtime, and comes with the size that it has there."""
    if isinstance(subject.module, FileModule):
        return subject.module.opener(subject.adapted(call)), ModelFigures()
    artifact = runtime.build(subject.module, workload := Workload([subject.adapted(call)]))
    return partial(artifact.runs, workload), ModelFigures(size_mb=artifact.size / 1e6)


def _in_place(model: nn.Module, call: Call) -> list[Run]:
    """Run the module where it is, without the copy that a runtime would make."""

    def run() -> None:
        call.fresh().apply(model)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return [run]
