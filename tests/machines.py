"""A made-up machine that gives the times, so that no test depends on this one's."""

import math

from nets import size

from secateurs._evaluate.costs import count_macs
from secateurs._runtimes.onnxruntime.runtime import OnnxRuntime
from secateurs._runtimes.protocol import Runtime
from secateurs._runtimes.pytorch import TorchRuntime
from secateurs._runtimes.timing import Timing, TimingPair


def time_layers_by(monkeypatch, milliseconds):
    """`milliseconds` is a function of one kernel."""
    for runtime in (OnnxRuntime, TorchRuntime):
        monkeypatch.setattr(runtime, "layer_times", lambda _, all_: [*map(milliseconds, all_)])


class Machine:
    """A call takes `fixed_ms`, and the rest of 10 ms in proportion to the model's weights."""

    def __init__(self, monkeypatch, fixed_ms=0.0):
        self.fixed_ms = fixed_ms
        self.quantized_share = 0.4  # of the time in float
        self.by_macs = False  # in proportion to its multiply-adds instead
        self.exponent = 1  # of that proportion. Below 1, the first cuts save less than predicted.
        self.timed = []  # the candidates' artifacts, in order
        self.errors = {}  # by the number of a timing: a factor on the candidate's time
        monkeypatch.setattr(Runtime, "time", lambda _, *pair: self._time(*pair))
        time_layers_by(monkeypatch, self._time_layer)

    def _time_layer(self, kernel):
        share = math.prod(kernel.weight_shape) / self._original_size
        return 0.15 * self.fixed_ms + (10 - self.fixed_ms) * share

    def milliseconds(self, artifact, original):
        share = size(artifact.model) / size(original.model)
        if self.by_macs:
            share = count_macs(artifact.model, original.call) / count_macs(
                original.model, original.call
            )
        ms = self.fixed_ms + (10 - self.fixed_ms) * share**self.exponent
        return ms * (self.quantized_share if artifact.quantization else 1)

    def _time(self, original, candidate, is_rough=False):
        self._original_size = size(original.model) if candidate is original else self._original_size
        ms = self.milliseconds(candidate, original)
        if candidate is not original:
            ms *= self.errors.get(len(self.timed), 1)
            self.timed.append(candidate)
        speedup = 10 / ms
        interval = 0.99 * speedup, 1.01 * speedup
        return TimingPair(Timing(10, 10, 1, (1, 1)), Timing(ms, ms, speedup, interval))
