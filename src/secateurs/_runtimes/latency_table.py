"""Latency tables: each kind of layer timed at several widths, and cached on disk."""

import contextlib
import hashlib
import json
import math
import os
import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import platformdirs
import torch
from scipy.optimize import nnls

from secateurs._graph.trace.contractions import Convolution
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.machine import local_machine
from secateurs._runtimes.target import Target

_MOST_COPIES = 3  # of one kind of layer; with more, the weights would overflow no further cache
_MOST_NUMBERS = 150e6  # in weights and activations, at full width. Layers beyond are left out.
_WIDEST_STEP = 16
# Kernels and threads take a convolution's outputs in blocks, of up to this many.
_BLOCK = 64
_OUTPUT_WIDTHS = range(8, 2 * _BLOCK + 1, 8)
_PROBE = Kernel(1, 32, 32, (24, 24), Convolution((3, 3), (1, 1), (1, 1), (1, 1), 1, False))


@dataclass(frozen=True)
class LayerTime:
    """A layer's milliseconds at full width, by what each part grows with."""

    fixed: float
    with_inputs: float
    with_outputs: float
    with_macs: float

    def at(self, kernel: Kernel, whole: Kernel) -> float:
        """Return the time of a narrower form of the layer `whole`."""
        inputs, outputs = kernel.inputs / whole.inputs, kernel.outputs / whole.outputs
        macs = math.prod(kernel.weight_shape) / math.prod(whole.weight_shape)
        growing = self.with_inputs * inputs + self.with_outputs * outputs + self.with_macs * macs
        return self.fixed + growing


@dataclass(frozen=True)
class LatencyTable:
    layers: dict[Kernel, LayerTime]
    step: int  # a convolution costs as much as one whose widths are rounded up to this
    waste: tuple[float, ...]  # how many more outputs a convolution pays for, at `_OUTPUT_WIDTHS`

    def charged(self, channels: np.ndarray) -> np.ndarray:
        """Return the widths that would take as long as these, if time grew evenly with width."""
        like = np.where(channels > _BLOCK, (channels - 1) % _BLOCK + 1 + _BLOCK, channels)
        return np.maximum(channels, self.step) + np.interp(like, _OUTPUT_WIDTHS, self.waste) / 2


def latency_table(
    kernels: Sequence[Kernel], layer_times: Callable[[Sequence[Kernel]], list[float]]
) -> LatencyTable:
    """Fit each kind of layer's time to its widths, from a runtime's `layer_times`."""
    timed = kernels_to_time(kernels)
    times = defaultdict(list)
    for kernel, ms in zip(timed, layer_times(timed), strict=True):
        if not math.isnan(ms):
            times[kernel.name].append(ms)
    return _fitted_table(kernels, {name: float(np.median(each)) for name, each in times.items()})


def kernels_to_time(kernels: Sequence[Kernel]) -> list[Kernel]:
    timed, room = [], _MOST_NUMBERS
    for kernel, count in Counter(kernels).items():
        activations = math.prod(kernel.input_shape) * (1 + kernel.outputs / kernel.inputs)
        numbers = math.prod(kernel.weight_shape) + activations
        count = min(count, _MOST_COPIES, int(room // numbers))
        timed += _corners(kernel) * count
        room -= count * numbers
    probes, widening = _probes(kernels)
    return timed + [*probes.values(), *widening] * _MOST_COPIES


def _probes(kernels: Sequence[Kernel]) -> tuple[dict[int, Kernel], list[Kernel]]:
    """Return convolutions that reveal the CPU's step in widths, and its blocks of outputs."""
    probe = replace(_PROBE, int8=any(each.int8 and each.form for each in kernels))
    narrower = {step: replace(probe, inputs=32 - step, outputs=32 - step) for step in (0, 4, 8)}
    return narrower, [replace(probe, outputs=width) for width in _OUTPUT_WIDTHS]


def _fitted_table(kernels: Sequence[Kernel], times: Mapping[str, float]) -> LatencyTable:
    probes, widening = _probes(kernels)

    def time_of(kernel: Kernel) -> float:
        return times[kernel.name]

    # A step counts if it saves at least half of what its multiply-adds promise.
    steps = [
        step
        for step in (4, 8)
        if time_of(probes[step]) / time_of(probes[0]) < (1 + (1 - step / 32) ** 2) / 2
    ]
    layers = {
        kernel: _fitted(kernel, [*map(time_of, _corners(kernel))])
        for kernel in dict.fromkeys(kernels)
        if all(corner.name in times for corner in _corners(kernel))
    }
    step = min(steps) if 8 in steps else _WIDEST_STEP
    return LatencyTable(layers, step, _waste(np.array([*map(time_of, widening)])))


def _waste(times: np.ndarray) -> tuple[float, ...]:
    """Return the extra time, in channels, above the line through one block and two blocks."""
    widths = np.array(_OUTPUT_WIDTHS)
    one, two = times[widths % _BLOCK == 0]
    as_wide_as = _BLOCK * (1 + (times - one) / max(two - one, two / 4))
    return tuple((as_wide_as - widths).clip(0, -widths % _BLOCK).tolist())


def _corners(kernel: Kernel) -> list[Kernel]:
    """List the layer at full width, and with fewer inputs, outputs or both; or fewer groups."""
    if kernel.form and (groups := kernel.form.groups) > 1:
        fewer = _narrow(groups)
        inputs, outputs = (width // groups * fewer for width in (kernel.inputs, kernel.outputs))
        form = replace(kernel.form, groups=fewer)
        return [kernel, replace(kernel, inputs=inputs, outputs=outputs, form=form)]
    return [
        replace(kernel, inputs=inputs, outputs=outputs)
        for inputs in (kernel.inputs, _narrow(kernel.inputs))
        for outputs in (kernel.outputs, _narrow(kernel.outputs))
    ]


def _narrow(width: int) -> int:
    """Return about a third of the width, rounded to one that every CPU runs efficiently."""
    return 16 * max(1, round(width / 48)) if width > 16 else 8 if width > 8 else width


def _fitted(kernel: Kernel, times: list[float]) -> LayerTime:
    inputs, outputs = np.array(
        [(each.inputs / kernel.inputs, each.outputs / kernel.outputs) for each in _corners(kernel)]
    ).T
    is_grouped = len(times) == 2
    macs = inputs if is_grouped else inputs * outputs
    if macs.min() == 1:
        return LayerTime(times[0] / 2, 0, 0, times[0] / 2)
    # Unless both sides vary on their own, all growth is taken for that of the multiply-adds.
    apart = not is_grouped and inputs.min() < 1 and outputs.min() < 1
    growth = np.stack([np.ones_like(macs), inputs * apart, outputs * apart, macs], 1)
    parts, _ = nnls(growth / np.array(times)[:, None], np.ones(len(times)))
    return LayerTime(*(parts * times[0] / parts.sum()).tolist())


def less_the_call(times: list[list[float]]) -> list[list[float]]:
    """What even the quickest layer takes is mostly the cost of a call, which a model pays once."""
    return (np.array(times) - 0.9 * np.min(times)).tolist()


def cached_times(
    kernels: Sequence[Kernel],
    target: Target,
    version: str,
    measure: Callable[[Sequence[Kernel]], list[list[float]]],
) -> list[float]:
    """Return the kernels' times from the disk cache, or else from the runs that `measure` times."""
    threads = target.threads or (os.cpu_count(), torch.get_num_threads())
    machine = platform.node(), local_machine(target)
    key = repr((machine, target.runtime, version, target.device, threads, kernels))
    folder = Path(platformdirs.user_cache_dir("secateurs"), "latency")
    file = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        times = [float(each) for each in json.loads(file.read_bytes())]
        if len(times) == len(kernels) and all(0 < each < math.inf for each in times):
            return times
    # The first run warms up. A busy machine only ever adds time, so a low quantile is taken.
    times = [float(np.quantile(runs[1:], 0.25)) for runs in measure(kernels)]
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(times))
    return times
