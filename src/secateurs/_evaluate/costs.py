"""What each of two models costs: counted, and timed side by side."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from secateurs._data.calls import Call
from secateurs._evaluate.counts import module_counts
from secateurs._evaluate.figures import Figures, ModelFigures, TargetFigures, merged
from secateurs._evaluate.layers import layer_figures
from secateurs._evaluate.own_metric import function_name
from secateurs._evaluate.subjects import Subject
from secateurs._runtimes.brief_timing import time_briefly
from secateurs._runtimes.deployment import deploy
from secateurs._runtimes.machine import processor
from secateurs._runtimes.onnxruntime.counts import onnx_counts
from secateurs._runtimes.onnxruntime.export import ExportError
from secateurs._runtimes.onnxruntime.module import OnnxModule
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.target import Target, torch_threads
from secateurs._runtimes.timing import Opener, Timing, time_side_by_side


def timing_figures(timings: list[Timing], target: Target, call: Call) -> Figures:
    before, after = (ModelFigures(latency_ms=t.latency_ms, p95_ms=t.p95_ms) for t in timings)
    cpu, features = processor()
    return Figures(
        original=before,
        candidate=after,
        speedup=timings[1].speedup,
        speedup_interval=timings[1].speedup_interval,
        target=TargetFigures(
            runtime=target.runtime,
            device=str(target.device),
            batch_size=call.size,
            threads=target.threads and int(target.threads),
            inputs=call.describe(),
            function=function_name(target.function, "function") if target.function else None,
            cpu=cpu,
            cpu_features=tuple(features),
        ),
    )


def audit_costs(
    subjects: Sequence[Subject], call: Call, target: Target | None, seconds: float
) -> Figures:
    """Without a target, timing takes about `seconds`, in torch unless one model is a file."""
    original, candidate = subjects
    figures = Figures(original=_counts(original, call), candidate=_counts(candidate, call))
    are_modules = not (original.is_file or candidate.is_file)
    with torch_threads(target.threads if target else None):
        if are_modules and original.placement == candidate.placement:
            layers = layer_figures(original.module, candidate.module, original.adapted(call))
            figures = replace(figures, layers=layers)
        if are_modules and target is None:
            first, second = (partial(_run, each.module, each.adapted(call)) for each in subjects)
            device = str(original.placement[0])
            used = Target(runtime="torch", device=device, threads=torch.get_num_threads())
            return merged(figures, timing_figures(time_briefly(first, second, seconds), used, call))
        try:
            openers, sizes = zip(
                *(_opener(each, call, target or Target()) for each in subjects), strict=True
            )
        except ExportError as error:
            if target is not None:
                raise
            return merged(
                figures, Figures(notes=(f"{error} So it was not timed beside the file.",))
            )
        figures = merged(figures, Figures(original=sizes[0], candidate=sizes[1]))
        if target is None:
            timings = time_briefly(openers[0](), openers[1](), seconds)
        else:
            timings = time_side_by_side(openers)
    return merged(figures, timing_figures(timings, target or Target(), call))


def _counts(subject: Subject, call: Call) -> ModelFigures:
    model, call, examples = subject.module, subject.adapted(call), call.size
    if isinstance(model, OnnxModule):
        feed = model.fitted(model.feed(call.args, call.kwargs))
        shapes = {name: array.shape for name, array in feed.items()}
        found: dict[str, Any] = onnx_counts(model.file, shapes)
        counts = ModelFigures(**found)
        examples = Call(tuple(map(torch.from_numpy, feed.values())), {}).size
    else:
        counts = module_counts(model, call)
    return replace(counts, macs=counts.macs and round(counts.macs / examples))


def _opener(subject: Subject, call: Call, target: Target) -> tuple[Opener, ModelFigures]:
    """A module is deployed on the target, and comes with the size that it has there."""
    model, call = subject.module, subject.adapted(call)
    if isinstance(model, OnnxModule):
        feed = model.fitted(model.feed(call.args, call.kwargs))
        return (lambda: partial(Session(model.file, target).run, feed)), ModelFigures()
    deployment = deploy(model, call, target)
    return deployment.open, ModelFigures(size_mb=deployment.size / 1e6)


def _run(model: nn.Module, call: Call) -> None:
    call.fresh().apply(model)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
