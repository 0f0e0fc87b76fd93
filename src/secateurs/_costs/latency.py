"""Predicted time on a target, as a function of the widths.

Layers cost what the latency table says. What is left of the original's measured time is shared out
among the other operators, by their number and size.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from secateurs._allocate.polynomial import Cost, Term
from secateurs._costs.terms import as_cost, mac_terms, presence, size_term
from secateurs._data.calls import Call
from secateurs._graph.analysis import Analysis
from secateurs._graph.rules.operators.reshapes import PERMUTATIONS
from secateurs._graph.trace.contractions import Convolution
from secateurs._graph.trace.intercept import is_identity
from secateurs._graph.trace.nodes import Node, Trace
from secateurs._graph.trace.record import record
from secateurs._graph.trace.sites import Site, find_layers
from secateurs._graph.trace.tails import tail_of
from secateurs._runtimes.deployment import Deployment
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.latency_table import Table, latency_table, table_from
from secateurs._runtimes.profile import Profile

# Rough nanoseconds, of which only the ratios matter.
_PER_OPERATOR = {"onnxruntime": 1500, "torch": 6000}
_PER_CALL = 10_000
_PER_ELEMENT = 0.4
_PER_MAC = 0.03
_LEAST_OUTSIDE_LAYERS = 0.03
_THIN_LAYERS = 0.1  # their kernels are less efficient
_FUSED = ("batch_norm", "add", "relu", "hardtanh")

Kernels = dict[str, list[Kernel]]  # by layer, one for each use


@dataclass(frozen=True)
class Latency:
    """What has been measured of the original on its target."""

    total_ms: float
    table: Table
    kernels: Kernels
    runtime: str
    workload: dict[str, np.ndarray]  # of what is timed, which may be more than was analysed

    def cost(self, analysis: Analysis) -> Cost:
        """In milliseconds."""
        layers, timed = [], set[Node]()
        for key, sites in analysis.layers.items():
            times = [*filter(None, map(self.table.layers.get, self.kernels.get(key, ())))]
            if times:
                parts = np.sum([[*vars(each).values()] for each in times], axis=0) / len(sites)
                layers += [term for site in sites for term in _layer_terms(analysis, site, parts)]
                timed.update(*(self._fused(analysis, site) for site in sites))
        in_layers = as_cost(analysis, layers)(analysis.sizes)
        outside = max(self.total_ms - in_layers, _LEAST_OUTSIDE_LAYERS * self.total_ms)
        others = [(_PER_CALL, []), *self._other_terms(analysis, timed)]
        return as_cost(
            analysis,
            _scaled(analysis, layers, self.total_ms - outside) + _scaled(analysis, others, outside),
        )

    def factoring_overhead(self, key: str) -> float:
        """What a second, thin layer adds, as a share of the time of the layer's multiply-adds."""
        times = [*filter(None, map(self.table.layers.get, self.kernels.get(key, ())))]
        fixed = sum(each.fixed + _PER_OPERATOR[self.runtime] / 1e6 for each in times)
        with_macs = sum(each.with_macs for each in times)
        return _THIN_LAYERS + fixed / with_macs if with_macs else math.inf

    def _fused(self, analysis: Analysis, site: Site) -> list[Node]:
        """ONNX Runtime makes one kernel of a convolution, its norm, its sum and its ReLU."""
        if self.runtime == "torch" or not isinstance(site.form, Convolution):
            return [site.node]
        tail = tail_of(analysis.trace, site.output)
        after = [*tail.chain, *filter(None, [tail.total, tail.activation])]
        return [site.node, *(node for node in after if node.name in _FUSED)]

    def _other_terms(self, analysis: Analysis, timed: set[Node]) -> Iterator[Term]:
        varying, recorded = analysis.trace.varying, _workload(analysis.trace)
        for node in analysis.trace.nodes:
            if node in timed or is_identity(node.op) or varying.isdisjoint(node.outputs):
                continue
            repeats, scale = self.workload.get(node.scope.path, 0) / recorded[node.scope.path]
            yield _PER_OPERATOR[self.runtime] * repeats, presence(analysis, node)
            yield from mac_terms(analysis, node, _PER_MAC * scale)
            if not node.op.is_view or node.name in PERMUTATIONS:
                moved = filter(varying.__contains__, (*node.outputs, node.inputs[0]))
                largest = max(moved, key=lambda value: value.bytes)
                yield size_term(analysis, node, largest, _PER_ELEMENT * scale)


def measure_latency(
    analysis: Analysis, original: Deployment, total_ms: float, in_int8: Collection[str] = ()
) -> Latency:
    trace = _timed_trace(analysis.plain_model, original.timed)
    kernels = _kernels(trace, in_int8)
    table = latency_table(usable(kernels), original.target)
    return Latency(total_ms, table, kernels, original.target.runtime, _workload(trace))


def profiled_latency(
    analysis: Analysis,
    original: Deployment,
    total_ms: float,
    in_int8: Collection[str],
    profile: Profile,
) -> Latency:
    trace = _timed_trace(analysis.plain_model, original.timed)
    kernels = _kernels(trace, in_int8)
    table = table_from(usable(kernels), profile.layers)
    return Latency(total_ms, table, kernels, original.target.runtime, _workload(trace))


def layer_kernels(model: nn.Module, call: Call, in_int8: Collection[str] = ()) -> Kernels:
    return _kernels(_timed_trace(model, call), in_int8)


def usable(kernels: Kernels) -> list[Kernel]:
    return [each for uses in kernels.values() for each in uses if math.prod(each.input_shape)]


def model_digest(kernels: Kernels) -> str:
    names = [each.name for each in usable(kernels)]
    return hashlib.sha256(str(names).encode()).hexdigest()[:16]


def _timed_trace(model: nn.Module, call: Call) -> Trace:
    trace = record(model, call)
    if trace.inputs:
        return trace
    # A function has no arguments. Whatever it holds or makes takes their place.
    made = [value for node in trace.nodes if not node.inputs for value in node.outputs]
    return replace(trace, inputs=[*trace.constants, *made])


def _kernels(trace: Trace, in_int8: Collection[str]) -> Kernels:
    return {
        key: [replace(_kernel(site), int8=key in in_int8) for site in sites]
        for key, sites in find_layers(trace).items()
    }


def _workload(trace: Trace) -> dict[str, np.ndarray]:
    """By module, how many operators it runs and how many bytes those give."""
    work: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for node in trace.nodes:
        work[node.scope.path] += 1, 1 + sum(value.bytes for value in node.outputs)
    return dict(work)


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


def _layer_terms(analysis: Analysis, site: Site, parts: np.ndarray) -> Iterator[Term]:
    fixed, *growing = parts
    yield fixed, presence(analysis, site.node)
    for value, ms in zip((site.input, site.output, site.weight), growing, strict=True):
        yield size_term(analysis, site.node, value, ms / max(math.prod(value.shape), 1))


def _scaled(analysis: Analysis, terms: list[Term], total: float) -> list[Term]:
    factor = total / max(as_cost(analysis, terms)(analysis.sizes), 1e-30)
    return [(factor * each, lengths) for each, lengths in terms]
