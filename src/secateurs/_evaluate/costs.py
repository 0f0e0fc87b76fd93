"""What each of two models costs: counted, and timed side by side."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from secateurs._data.calls import Call
from secateurs._evaluate.counts import module_counts
from secateurs._evaluate.findings import Figures, merged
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
    before, after = ({"latency_ms": t.latency_ms, "p95_ms": t.p95_ms} for t in timings)
    cpu, features = processor()
    return {
        "original": before,
        "candidate": after,
        "speedup": timings[1].speedup,
        "speedup_interval": list(timings[1].speedup_interval),
        "target": {
            "runtime": target.runtime,
            "device": str(target.device),
            "batch_size": call.size,
            "threads": target.threads and int(target.threads),
            "inputs": call.describe(),
            "function": target.function and function_name(target.function, "function"),
            "cpu": cpu,
            "cpu_features": list(features),
        },
    }


def audit_costs(
    subjects: Sequence[Subject], call: Call, target: Target | None, seconds: float
) -> Figures:
    """Without a target, timing takes about `seconds`, in torch unless one model is a file."""
    original, candidate = subjects
    figures: Figures = {"original": _counts(original, call), "candidate": _counts(candidate, call)}
    are_modules = not (original.is_file or candidate.is_file)
    with torch_threads(target.threads if target else None):
        if are_modules and original.placement == candidate.placement:
            figures["layers"] = layer_figures(
                original.module, candidate.module, original.adapted(call)
            )
        if are_modules and target is None:
            first, second = (partial(_run, each.module, each.adapted(call)) for each in subjects)
            device = str(original.placement[0])
            used = Target(runtime="torch", device=device, threads=torch.get_num_threads())
            return merged(figures, timing_figures(time_briefly(first, second, seconds), used, call))
        try:
            openers = [
                _opener(each, call, target or Target(), figures[each.side]) for each in subjects
            ]
        except ExportError as error:
            if target is not None:
                raise
            return merged(figures, {"notes": [f"{error} So it was not timed beside the file."]})
        if target is None:
            timings = time_briefly(openers[0](), openers[1](), seconds)
        else:
            timings = time_side_by_side(openers)
    return merged(figures, timing_figures(timings, target or Target(), call))


def _counts(subject: Subject, call: Call) -> Figures:
    model, call, examples = subject.module, subject.adapted(call), call.size
    if isinstance(model, OnnxModule):
        feed = model.fitted(model.feed(call.args, call.kwargs))
        counts = onnx_counts(model.file, {name: array.shape for name, array in feed.items()})
        examples = Call(tuple(map(torch.from_numpy, feed.values())), {}).size
    else:
        counts = module_counts(model, call)
    return counts | {"macs": (macs := counts.get("macs")) and round(macs / examples)}


def _opener(subject: Subject, call: Call, target: Target, counts: Figures) -> Opener:
    """A module is deployed on the target, and `counts` gets the size that it has there."""
    model, call = subject.module, subject.adapted(call)
    if isinstance(model, OnnxModule):
        feed = model.fitted(model.feed(call.args, call.kwargs))
        return lambda: partial(Session(model.file, target).run, feed)
    deployment = deploy(model, call, target)
    counts["size_mb"] = deployment.size / 1e6
    return deployment.open


def _run(model: nn.Module, call: Call) -> None:
    call.fresh().apply(model)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
