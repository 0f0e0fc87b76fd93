"""Another machine as a runtime, through the profile that `on_device.py` has measured there.

Candidates are still built and timed here, which catches what a cost model misses on any machine.
That time is then corrected by how differently the two machines' layer times see the candidate.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from secateurs._data import trees
from secateurs._data.calls import checked_outputs
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError, summarise
from secateurs._graph.trace.nodes import Trace
from secateurs._runtimes.kernels import Kernel, layer_kernels, model_digest, non_empty, timed_trace
from secateurs._runtimes.latency_table import latency_table
from secateurs._runtimes.machine import Machine
from secateurs._runtimes.onnxruntime.artifact import OnnxArtifact
from secateurs._runtimes.onnxruntime.axes import Axis, resized
from secateurs._runtimes.onnxruntime.on_device import FLOAT, VERSION
from secateurs._runtimes.onnxruntime.runtime import OnnxRuntime
from secateurs._runtimes.protocol import Artifact, ModuleArtifact
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import SHORT, Timing, TimingPair
from secateurs._runtimes.workload import Workload

_NS_PER_BYTE = 0.1
_LEAST_OUTSIDE_LAYERS = 0.03  # of a model's time


@dataclass(frozen=True)
class Profile:
    model: str  # a digest of its layers' shapes
    shapes: list[list[int]]  # of the timed inputs
    machine: str
    threads: int | None
    products_overflow: bool
    latency_ms: float  # of the original
    speedups: dict[str, float]  # of the uncut model, by precision
    layers: dict[str, float]  # milliseconds, by `Kernel.name`


def read_profile(path: str | PathLike[str]) -> Profile:
    try:
        found = json.loads(Path(path).read_bytes())
        if found["version"] != VERSION:
            raise SecateursError(f"The profile '{path}' needs a later release of secateurs.")
        return Profile(
            str(found["model"]),
            [[int(length) for length in shape] for shape in found["shapes"]],
            str(found["machine"]),
            found["threads"] and int(found["threads"]),
            bool(found["products_overflow"]),
            _positive(found["models"][FLOAT]["latency_ms"]),
            {kind: _positive(each["speedup"]) for kind, each in found["models"].items()},
            {name: _positive(ms) for name, ms in found["layers"].items()},
        )
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise SecateursError(
            f"'{path}' is not a profile ({summarise(error)}). Write a folder with `secateurs "
            "probe`, run its script on the other machine, and pass the profile.json that it leaves."
        ) from error


def _positive(number: float) -> float:
    if not 0 < number < math.inf:
        raise ValueError(f"{number} is not a time")
    return float(number)


@dataclass(frozen=True)
class _Uncut:
    """The uncut model in one precision, as it was timed here."""

    speedup: float
    int8_layers: int


class ProfileRuntime(OnnxRuntime):
    def __init__(self, target: Target) -> None:
        assert target.profile is not None
        self._profile = profile = read_profile(target.profile)
        threads = target.threads or (profile.threads and min(profile.threads, os.cpu_count() or 1))
        portable = target.portable or profile.products_overflow
        super().__init__(replace(target, threads=threads, portable=portable))
        self.precisions = tuple(each for each in self.precisions if each in profile.speedups)
        self._uncut = {FLOAT: _Uncut(1, 0)}

    @property
    def machine(self) -> Machine:
        return Machine(self._profile.machine, (), self._profile.threads, is_remote=True)

    def build(self, model: nn.Module, workload: Workload, tokenizer: Any = None) -> OnnxArtifact:
        """Build for the input shapes that the profile has timed."""
        shapes, example = self._profile.shapes, workload.calls[0]
        has_same_axes = [each.ndim for each in trees.tensors(example)] == [*map(len, shapes)]
        if has_same_axes and self.target.inputs is None:
            lengths: dict[Axis, int] = {
                ((n, d),): size for n, dims in enumerate(shapes) for d, size in enumerate(dims)
            }
            example = resized(example, lengths)
            checked_outputs(example, throwaway(model))
        if model_digest(layer_kernels(timed_trace(model, example))) != self._profile.model or (
            not has_same_axes
        ):
            raise SecateursError(
                f"The profile is of another model or of other inputs: it timed {shapes}, and "
                f"here the inputs are {example.describe()}. Make it again with `secateurs probe`."
            )
        return super().build(model, replace(workload, calls=[example]))

    def layer_times(self, kernels: Sequence[Kernel]) -> list[float]:
        return [self._profile.layers.get(each.name, math.nan) for each in kernels]

    def why_not_quantize(self, method: str, original: Artifact | None = None) -> str | None:
        if any(method in each for each in self.precisions):
            return super().why_not_quantize(method, original)
        return (
            f"The profile has no times for {method}. Leave that out of methods, or make the "
            f"profile again from `secateurs probe --methods {method}`."
        )

    def time(self, original: Artifact, candidate: Artifact, instances: int = SHORT) -> TimingPair:
        assert isinstance(original, ModuleArtifact) and isinstance(candidate, ModuleArtifact)
        here = super().time(original, candidate, instances)
        precision = candidate.quantization.precision if candidate.quantization else FLOAT
        if precision not in self._uncut:
            self._uncut[precision] = self._time_uncut(original, candidate, here)
        uncut = self._uncut[precision]
        # A model with only some of its layers in int8 gets that part of the difference.
        part = len(candidate.int8_layers) / uncut.int8_layers if uncut.int8_layers else 1
        speedups = uncut.speedup**part, self._profile.speedups[precision] ** part
        gain = speedups[1] / speedups[0]
        if candidate.model is not original.model:
            totals = here.original.latency_ms / speedups[0], self._profile.latency_ms / speedups[1]
            gain *= _share_left(original, candidate, super().layer_times, totals[0])
            gain /= _share_left(original, candidate, self.layer_times, totals[1])
        return TimingPair(self._moved(here.original, 1), self._moved(here.candidate, gain))

    def _time_uncut(
        self, original: ModuleArtifact, candidate: ModuleArtifact, here: TimingPair
    ) -> _Uncut:
        """Time here what the profile timed there. Usually the candidate is just that."""
        assert candidate.quantization is not None
        if candidate.model is not original.model or candidate.quantization.float_layers:
            everywhere = replace(candidate.quantization, float_layers=frozenset())
            candidate = self.quantizer(original, [original.call], {})(everywhere)
            here = super().time(original, candidate)
        return _Uncut(here.speedup, len(candidate.int8_layers))

    def _moved(self, timing: Timing, gain: float) -> Timing:
        (low, high), speedup = timing.speedup_interval, timing.speedup * gain
        ms = self._profile.latency_ms / speedup
        return Timing(
            ms, timing.p95_ms * ms / timing.latency_ms, speedup, (low * gain, high * gain)
        )


def _share_left(
    original: Artifact,
    candidate: ModuleArtifact,
    layer_times: Callable[[Sequence[Kernel]], list[float]],
    total_ms: float,
) -> float:
    """Predict the candidate's share of the uncut model's time, on one machine."""
    before, after = (timed_trace(each.model, each.call) for each in (original, candidate))
    whole = layer_kernels(before, candidate.int8_layers)
    table = latency_table(non_empty(whole), layer_times).layers

    def in_layers(trace: Trace) -> float:
        ms = 0.0
        for key, kernels in layer_kernels(trace).items():
            # The two factors of a layer lie one module below it.
            uncut = whole.get(key) or whole.get(key.rsplit(".", 2)[0] + ".weight", [])
            pairs = zip(kernels, uncut, strict=False)
            ms += sum(table[full].at(kernel, full) for kernel, full in pairs if full in table)
        return ms

    def operators(trace: Trace) -> float:
        made = (value for node in trace.nodes for value in node.outputs if value in trace.varying)
        return sum(OnnxRuntime.operator_ns + _NS_PER_BYTE * value.bytes for value in made)

    outside = max(1 - in_layers(before) / total_ms, _LEAST_OUTSIDE_LAYERS)
    layers_left = in_layers(after) / max(in_layers(before), 1e-30)
    return (1 - outside) * layers_left + outside * operators(after) / operators(before)
