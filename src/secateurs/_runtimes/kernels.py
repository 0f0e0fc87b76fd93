"""The shapes of a model's convolutions and linear layers, which runtimes time on their own."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import astuple, dataclass, replace

from torch import nn

from secateurs._data.calls import Call
from secateurs._graph.surgery.apply import plain
from secateurs._graph.trace.contractions import Convolution
from secateurs._graph.trace.nodes import Trace
from secateurs._graph.trace.record import record
from secateurs._graph.trace.sites import Site, find_layers


@dataclass(frozen=True)
class Kernel:
    """A convolution, or without a `form` a linear layer."""

    rows: int  # a convolution's examples
    inputs: int
    outputs: int
    size: tuple[int, ...] = ()  # of the input's positions
    form: Convolution | None = None
    int8: bool = False

    @property
    def name(self) -> str:
        """The key under which a saved profile holds its time."""
        return str(astuple(self))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.rows, self.inputs, *self.size

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if self.form is None:
            return self.inputs, self.outputs
        whole, split = (self.outputs, self.inputs)[:: -1 if self.form.transposed else 1]
        return whole, split // self.form.groups, *self.form.kernel


Kernels = dict[str, list[Kernel]]  # by the layer's key, one for each time that it runs


def timed_trace(model: nn.Module, call: Call) -> Trace:
    trace = record(plain(model), call)
    if trace.inputs:
        return trace
    # A target's function has no arguments, so the tensors that it holds or makes count as inputs.
    made = [value for node in trace.nodes if not node.inputs for value in node.outputs]
    return replace(trace, inputs=[*trace.constants, *made])


def layer_kernels(trace: Trace, int8_layers: Collection[str] = ()) -> Kernels:
    return {
        key: [replace(_kernel(site), int8=key in int8_layers) for site in sites]
        for key, sites in find_layers(trace).items()
    }


def non_empty(kernels: Kernels) -> list[Kernel]:
    return [each for uses in kernels.values() for each in uses if math.prod(each.input_shape)]


def model_digest(kernels: Kernels) -> str:
    """Identify a model and its input size, for a profile."""
    names = [each.name for each in non_empty(kernels)]
    return hashlib.sha256(str(names).encode()).hexdigest()[:16]


def _kernel(site: Site) -> Kernel:
    if not isinstance(form := site.form, Convolution):
        return Kernel(site.rows, site.columns, math.prod(site.weight.shape) // site.columns)
    shape, axis = site.input.shape, form.channel_axis
    size = shape[axis + 1 :]
    # A kernel is padded alike on both sides, which must not leave it without an output.
    if form.transposed:
        form = replace(form, padding=(0,) * len(size))
    else:
        reach = zip(size, form.kernel, form.dilation, form.padding, strict=True)
        size = tuple(max(n, d * (k - 1) + 1 - 2 * p) for n, k, d, p in reach)
    return Kernel(math.prod(shape[:axis]), shape[axis], site.output.shape[axis], size, form)
