"""Predicting how long each step of a search takes, from the first batches and the layers' sizes."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from secateurs._data.devices import device_of
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway
from secateurs._fit.calibration import Calibration
from secateurs._fit.precision import fast_products, quick_exact_products
from secateurs._graph.analysis import Analysis
from secateurs._graph.onnx.graph import OnnxGraph
from secateurs._graph.trace.sites import Site
from secateurs._methods.baseline import examples_for_8_bits

# Of an export with its check: a fixed part, and parts for each operator and each byte.
_EXPORT = 0.8, 0.016, 1.5e-8
_COMPILER = 20, 0.1  # seconds in all, and for each operator
_TIMING = 2.5, 1e-8  # a fixed part, and one for each byte, since the models are opened often
_EACH_OPERATOR = 1.5e-4  # that Python spends on one operator of one batch, in a repair
_MATRIX = 384


@dataclass(frozen=True)
class Forecast:
    """All in seconds."""

    analysis: Analysis
    example: float  # of a forward pass, for one example
    each_mac: float  # in a product of large matrices
    batch_size: float
    exports: bool

    @property
    def build(self) -> float:
        return self.rewrite + _EXPORT[1] * len(self.analysis.trace.nodes) * self.exports

    @property
    def rewrite(self) -> float:
        """Writing a file from another, which takes no export."""
        return _EXPORT[0] + _EXPORT[2] * self._bytes if self.exports else 0.1

    @property
    def first_build(self) -> float:
        """The original's export is checked at many sizes. A user's own file needs none."""
        return self.rewrite if isinstance(self.analysis.model, OnnxGraph) else 2 * self.build

    @property
    def timing(self) -> float:
        return _TIMING[0] + _TIMING[1] * self._bytes + 50 * self.example

    @property
    def compiling(self) -> float:
        return _COMPILER[0] + _COMPILER[1] * len(self.analysis.trace.nodes)

    def quantization(self, examples: int) -> float:
        """Calibrating a quantizer, and rounding the weights."""
        count = min(examples, examples_for_8_bits(self.analysis))
        return (self._collecting(count) + 1.5 * self.rewrite) * self.exports

    def statistics(self, examples: int) -> float:
        """Collecting them, and ranking the units."""
        ranking = sum(3 * min(site.columns, 4096) ** 3 for site in self._sites)
        return self._collecting(examples) + ranking * self.each_mac

    def repair(self, examples: int) -> float:
        macs = 0.0
        for site in self._sites:
            columns, outputs = _widths(site)
            wanted = max(8 * columns, 16384, min(64 * columns, 1e11 / columns**2))
            rows = min(self._rows(site, examples), wanted)
            macs += rows * columns * (columns / 2 + 6 * outputs) + 3 * min(columns, rows) ** 3
        python = 3 * self._overhead(examples) + 0.01 * len(self._sites)
        return macs * self.each_mac + 0.8 * examples * self.example + python

    def _collecting(self, examples: float) -> float:
        macs = 0.0
        for site in self._sites:
            (columns, outputs), rows = _widths(site), self._rows(site, examples)
            macs += min(rows, max(12288, 4 * columns)) * columns**2 * 0.6
            macs += min(rows, 6144) * min(outputs, 2048) ** 2 * 0.6
        return macs * self.each_mac + 2.2 * examples * self.example + 2 * self._overhead(examples)

    def _overhead(self, examples: float) -> float:
        return _EACH_OPERATOR * len(self.analysis.trace.nodes) * examples / self.batch_size

    def _rows(self, site: Site, examples: float) -> float:
        return site.rows / self.analysis.call.size * examples

    @property
    def _sites(self) -> list[Site]:
        return [sites[0] for sites in self.analysis.layers.values()]

    @property
    def _bytes(self) -> int:
        return sum(value.bytes for value in self.analysis.trace.weights)


def forecast(analysis: Analysis, calibration: Calibration, exports: bool) -> Forecast:
    model, device = throwaway(analysis.model), device_of(analysis.model)
    batch = calibration.batches[len(calibration.batches) // 2]
    # How often it runs depends on the machine, and must change no later draw.
    with seeded(0), quick_exact_products(model):
        example = _least_seconds(lambda: batch.call.outputs(model), device) / batch.size
    matrix = torch.ones(_MATRIX, _MATRIX, device=device)
    with fast_products(analysis, calibration):
        each_mac = _least_seconds(lambda: matrix @ matrix, device) / _MATRIX**3
    batch_size = calibration.count / len(calibration.batches)
    return Forecast(analysis, example, each_mac, batch_size, exports)


def _least_seconds(run: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 2 and sum(times) < 2:  # The first run may compile kernels.
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _widths(site: Site) -> tuple[int, float]:
    columns = max(site.columns, 1)
    return columns, math.prod(site.weight.shape) / columns
