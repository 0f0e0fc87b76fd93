"""A latency model of a typical CPU, which measures nothing and so is the same on every machine."""

import math

import numpy as np

from secateurs._graph.analysis import Analysis
from secateurs._methods.costs.latency import LatencyModel, workload
from secateurs._methods.costs.steps import LEAST_STEP
from secateurs._methods.costs.terms import CostTerms
from secateurs._runtimes.kernels import Kernel, layer_kernels, non_empty
from secateurs._runtimes.latency_table import LatencyTable, LayerTime
from secateurs._runtimes.protocol import ModuleRuntime
from secateurs._search.polynomial import Cost

# Rough nanoseconds of a layer: for a call, for each number read or written, for a multiply-add.
_PER_CALL, _PER_ELEMENT, _PER_MAC = 2000, 0.1, 0.015
_VECTOR_WIDTH = 16  # A convolution pays for whole vectors of so many channels.


class _NominalTable(LatencyTable):
    def charged(self, channels: np.ndarray) -> np.ndarray:
        return np.ceil(np.maximum(channels, 1) / _VECTOR_WIDTH) * _VECTOR_WIDTH


class _NominalLatency(LatencyModel):
    def cost(self, terms: CostTerms) -> Cost:
        layers, others = self.unscaled_terms(terms)
        return terms.cost(layers + [(ns / 1e6, lengths) for ns, lengths in others])


def nominal_latency(runtime: ModuleRuntime, analysis: Analysis) -> LatencyModel:
    """Predict the time for one example."""
    kernels, examples = layer_kernels(analysis.trace), analysis.call.size
    layers = {each: _layer_time(each, examples) for each in non_empty(kernels)}
    work = {path: each / (1, examples) for path, each in workload(analysis.trace).items()}
    return _NominalLatency(math.nan, _NominalTable(layers, LEAST_STEP, ()), kernels, runtime, work)


def _layer_time(kernel: Kernel, examples: int) -> LayerTime:
    stride = math.prod(kernel.form.stride) if kernel.form and not kernel.form.transposed else 1
    rows = kernel.rows * math.prod(kernel.size) / examples
    nanoseconds = (
        _PER_CALL,
        _PER_ELEMENT * rows * kernel.inputs,
        _PER_ELEMENT * rows / stride * kernel.outputs,
        _PER_MAC * rows / stride * math.prod(kernel.weight_shape),
    )
    return LayerTime(*(each / 1e6 for each in nanoseconds))
