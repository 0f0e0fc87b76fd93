"""Predicted time on a runtime, as a function of the search's options.

Layers cost what the latency table says. What is left of the measured time is shared out among the
other operators, by their number and size.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass

import numpy as np

from secateurs._graph.rules.operators.reshapes import PERMUTATIONS
from secateurs._graph.trace.contractions import Convolution
from secateurs._graph.trace.intercept import is_identity
from secateurs._graph.trace.nodes import Node, Trace
from secateurs._graph.trace.sites import Site
from secateurs._graph.trace.tails import tail_of
from secateurs._methods.costs.terms import CostTerms
from secateurs._runtimes.kernels import Kernels, layer_kernels, non_empty, timed_trace
from secateurs._runtimes.latency_table import LatencyTable, LayerTime, latency_table
from secateurs._runtimes.protocol import ModuleArtifact, ModuleRuntime
from secateurs._search.polynomial import Cost, Term

# Rough nanoseconds, of which only the ratios matter.
_PER_CALL = 10_000
_PER_ELEMENT = 0.4
_PER_MAC = 0.03
_GPU_SHARE = 0.01  # of those last two, since a GPU starts a kernel no faster than a CPU does
_LEAST_OUTSIDE_LAYERS = 0.03
_TIME_EXPONENT = 0.8  # On a CPU, time falls more slowly than work, as all weights are still read.
_THIN_LAYERS = 0.1  # Their kernels are less efficient by this share.
_FUSED = ("batch_norm", "add", "relu", "hardtanh")


@dataclass(frozen=True, eq=False)
class LatencyModel:
    """The measured times of the uncut model in one precision."""

    total_ms: float
    table: LatencyTable
    kernels: Kernels
    runtime: ModuleRuntime
    workload: dict[str, np.ndarray]  # of the timed call, which may be more than was analysed

    def cost(self, terms: CostTerms) -> Cost:
        """Predict the milliseconds of the timed call."""
        layers, others = self.unscaled_terms(terms)
        in_layers = terms.cost(layers)(terms.whole)
        outside = max(self.total_ms - in_layers, _LEAST_OUTSIDE_LAYERS * self.total_ms)
        return terms.cost(
            _scaled(terms, layers, self.total_ms - outside) + _scaled(terms, others, outside)
        )

    def unscaled_terms(self, terms: CostTerms) -> tuple[list[Term], list[Term]]:
        """Return the layers' milliseconds by the table, and the other operators' nanoseconds."""
        layers, timed = list[Term](), set[Node]()
        for key, sites in terms.analysis.layers.items():
            if times := self._times(key):
                parts = np.sum([*map(astuple, times)], axis=0) / len(sites)
                layers += [term for site in sites for term in _layer_terms(terms, site, parts)]
                timed.update(*(self._fused(terms.analysis.trace, site) for site in sites))
        return layers, [(_PER_CALL, []), *self._other_terms(terms, timed)]

    def time_at(self, work: np.ndarray) -> np.ndarray:
        """Return the shares of the time that smaller inputs leave, from the shares of the work."""
        if not self.runtime.launches_kernels:
            return work**_TIME_EXPONENT
        parts = [astuple(each) for key in self.kernels for each in self._times(key)]
        fixed = sum(each[0] for each in parts) / max(np.sum(parts), 1e-30)
        return fixed + (1 - fixed) * work

    def factoring_overhead(self, key: str) -> float:
        """Return what a second, thin layer adds, as a share of the time of the multiply-adds."""
        fixed = sum(each.fixed + self.runtime.operator_ns / 1e6 for each in self._times(key))
        with_macs = sum(each.with_macs for each in self._times(key))
        return _THIN_LAYERS + fixed / with_macs if with_macs else math.inf

    def _times(self, key: str) -> list[LayerTime]:
        return [*filter(None, map(self.table.layers.get, self.kernels.get(key, ())))]

    def _fused(self, trace: Trace, site: Site) -> list[Node]:
        """Return the operators that run as one kernel with the layer."""
        if not (self.runtime.fuses_convolutions and isinstance(site.form, Convolution)):
            return [site.node]
        tail = tail_of(trace, site.output)
        after = [*tail.chain, *filter(None, [tail.total, tail.activation])]
        return [site.node, *(node for node in after if node.name in _FUSED)]

    def _other_terms(self, terms: CostTerms, timed: set[Node]) -> Iterator[Term]:
        trace = terms.analysis.trace
        recorded = workload(trace)
        for node in trace.nodes:
            if node in timed or is_identity(node.op) or trace.varying.isdisjoint(node.outputs):
                continue
            repeats, scale = self.workload.get(node.scope.path, 0) / recorded[node.scope.path]
            scale *= _GPU_SHARE if self.runtime.launches_kernels else 1
            yield terms.once(node, self.runtime.operator_ns * repeats)
            yield from terms.per_mac(node, _PER_MAC * scale)
            if not node.op.is_view or node.name in PERMUTATIONS:
                moved = filter(trace.varying.__contains__, (*node.outputs, node.inputs[0]))
                largest = max(moved, key=lambda value: value.bytes)
                yield terms.per_element(largest, _PER_ELEMENT * scale, node)


def measure_latency(runtime: ModuleRuntime, uncut: ModuleArtifact, total_ms: float) -> LatencyModel:
    """Time the layers of an uncut artifact, whose whole call takes `total_ms`."""
    trace = timed_trace(uncut.model, uncut.timed_call)
    kernels = layer_kernels(trace, uncut.int8_layers)
    table = latency_table(non_empty(kernels), runtime.layer_times)
    return LatencyModel(total_ms, table, kernels, runtime, workload(trace))


def workload(trace: Trace) -> dict[str, np.ndarray]:
    """For each module, count the operators that it runs and the bytes that those write."""
    work: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for node in trace.nodes:
        work[node.scope.path] += 1, 1 + sum(value.bytes for value in node.outputs)
    return dict(work)


def _layer_terms(terms: CostTerms, site: Site, parts: np.ndarray) -> Iterator[Term]:
    fixed, *growing = parts
    yield terms.once(site.node, fixed)
    for value, ms in zip((site.input, site.output, site.weight), growing, strict=True):
        yield terms.per_element(value, ms / max(math.prod(value.shape), 1), site.node)


def _scaled(terms: CostTerms, some: list[Term], total: float) -> list[Term]:
    factor = total / max(terms.cost(some)(terms.whole), 1e-30)
    return [(factor * amount, lengths) for amount, lengths in some]
