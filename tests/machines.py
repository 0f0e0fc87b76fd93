"""A made-up machine that gives the times, so that no test depends on this one's."""

import math

import numpy as np
from nets import size

from secateurs._audit.costs.timed import count_macs
from secateurs._runtimes.onnxruntime.runtime import OnnxRuntime
from secateurs._runtimes.protocol import Runtime
from secateurs._runtimes.pytorch.runtime import TorchRuntime
from secateurs._runtimes.timing import Timing, TimingPair


def time_layers_by(monkeypatch, milliseconds):
    """`milliseconds` is a function of one kernel."""
    for runtime in (OnnxRuntime, TorchRuntime):
        monkeypatch.setattr(runtime, "layer_times", lambda _, all_: [*map(milliseconds, all_)])


class Machine:
    """A call takes `fixed_ms`, and the rest of 10 ms by the share of the weights that is left."""

    def __init__(self, monkeypatch, fixed_ms=0.0, noise=0.0, seed=0):
        self.fixed_ms = fixed_ms
        self.quantized_share = 0.4  # of the time in float
        self.by_macs = False  # by the share of the multiply-adds instead
        self.curve = lambda share: share  # The layers' own times know nothing of its plateaus.
        self.noise = noise  # the standard deviation of a timing, of which its interval is silent
        self.timed = []  # the candidates' artifacts, in order
        self.errors = {}  # by the number of a timing: a factor on the candidate's time
        self._random = np.random.default_rng(seed)
        monkeypatch.setattr(Runtime, "time", lambda _, *pair: self._time(*pair))
        time_layers_by(monkeypatch, self._time_layer)

    def _time_layer(self, kernel):
        share = math.prod(kernel.weight_shape) / self._original_size
        return 0.15 * self.fixed_ms + (10 - self.fixed_ms) * share

    def true_speedup(self, share):
        return 10 / (self.fixed_ms + (10 - self.fixed_ms) * self.curve(share))

    def _time(self, original, candidate, *_):
        self._original_size = size(original.model)
        share = size(candidate.model) / self._original_size
        if self.by_macs:
            after, before = (count_macs(x.model, original.call) for x in (candidate, original))
            share = after / before
        speedup = self.true_speedup(share) / (self.quantized_share if candidate.quantization else 1)
        if candidate is not original:
            speedup /= self.errors.get(len(self.timed), 1) * self._random.lognormal(0, self.noise)
            self.timed.append(candidate)
        ms, interval = 10 / speedup, (0.99 * speedup, 1.01 * speedup)
        return TimingPair(Timing(10, 10, 1, (1, 1)), Timing(ms, ms, speedup, interval))
