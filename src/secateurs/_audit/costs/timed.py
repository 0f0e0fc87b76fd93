"""What each of two models costs: counted, and timed side by side."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from secateurs._audit.costs.counts import module_counts
from secateurs._audit.costs.layers import layer_figures
from secateurs._audit.own_metric import function_name
from secateurs._audit.subjects import Subject
from secateurs._data.calls import Call
from secateurs._data.models import count_parameters
from secateurs._graph.surgery.apply import plain
from secateurs._report.figures import Figures, ModelFigures, TargetFigures, merged
from secateurs._runtimes.onnxruntime.counts import onnx_counts
from secateurs._runtimes.onnxruntime.export import ExportError
from secateurs._runtimes.onnxruntime.module import OnnxModule
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.protocol import Runtime
from secateurs._runtimes.registry import open_runtime
from secateurs._runtimes.target import Target, torch_threads
from secateurs._runtimes.timing import Opener, Run, TimingPair, time_side_by_side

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


def timing_figures(timing: TimingPair, runtime: Runtime, call: Call) -> Figures:
    target, machine = runtime.target, runtime.machine
    before, after = (
        ModelFigures(latency_ms=each.latency_ms, p95_ms=each.p95_ms)
        for each in (timing.original, timing.candidate)
    )
    return Figures(
        original=before,
        candidate=after,
        speedup=timing.speedup,
        speedup_interval=timing.candidate.speedup_interval,
        target=TargetFigures(
            runtime=target.runtime,
            device=str(target.device),
            batch_size=call.size,
            threads=machine.threads,
            inputs=call.describe(),
            function=function_name(target.function, "function") if target.function else None,
            cpu=machine.cpu,
            cpu_features=machine.cpu_features,
            gpu=machine.gpu,
            predicted=machine.is_remote or None,
        ),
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
            timing = TimingPair(*time_side_by_side(openers, seconds))
            return merged(figures, timing_figures(timing, runtime, call))
        runtime = open_runtime(target or Target())
        try:
            (first, before), (second, after) = (_opener(each, call, runtime) for each in subjects)
        except ExportError as error:
            if target is not None:
                raise
            return merged(
                figures, Figures(notes=(f"{error} So it was not timed beside the file.",))
            )
        timing = TimingPair(*time_side_by_side([first, second], None if target else seconds))
    return merged(
        figures, Figures(original=before, candidate=after), timing_figures(timing, runtime, call)
    )


def _counts(subject: Subject, call: Call) -> ModelFigures:
    model, call, examples = subject.module, subject.adapted(call), call.size
    if isinstance(model, OnnxModule) and model.file.suffix.lower() == ".xml":
        files = model.file, model.file.with_suffix(".bin")
        return ModelFigures(size_mb=sum(each.stat().st_size for each in files) / 1e6)
    if isinstance(model, OnnxModule):
        feed = model.fitted(model.feed(call.args, call.kwargs))
        shapes = {name: array.shape for name, array in feed.items()}
        found: dict[str, Any] = onnx_counts(model.file, shapes)
        counts = ModelFigures(**found)
        examples = Call(tuple(map(torch.from_numpy, feed.values())), {}).size
    else:
        counts = module_counts(model, call)
    return replace(counts, macs=counts.macs and round(counts.macs / examples))


def _opener(subject: Subject, call: Call, runtime: Runtime) -> tuple[Opener, ModelFigures]:
    """A module is built on the runtime, and comes with the size that it has there."""
    model, call = subject.module, subject.adapted(call)
    if isinstance(model, OnnxModule):
        feed = model.fitted(model.feed(call.args, call.kwargs))
        arrays = Call(tuple(map(torch.from_numpy, feed.values())), {})
        return (lambda: Session(model.file, runtime.target).opened(arrays)), ModelFigures()
    artifact = runtime.build(model, call)
    return artifact.open, ModelFigures(size_mb=artifact.size / 1e6)


def _in_place(model: nn.Module, call: Call) -> Run:
    """Run the module where it is, without the copy that a runtime would make."""

    def run() -> None:
        call.fresh().apply(model)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return run
