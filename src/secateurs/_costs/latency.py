"""Predicted time on a target, as a function of the widths.

Layers cost what the latency table says. What is left of the original's measured time is shared out
among the other operators, by their number and size.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from secateurs._costs.polynomial import Cost, Term
from secateurs._costs.tables import Table, latency_table
from secateurs._costs.terms import as_cost, mac_terms, presence, size_term
from secateurs._data import trees
from secateurs._runtimes.deployment import Deployment
from secateurs._runtimes.kernels import Kernel
from secateurs._structure.analysis import Analysis
from secateurs._structure.contractions import Convolution
from secateurs._structure.intercept import is_identity
from secateurs._structure.record import record
from secateurs._structure.rules.reshapes import PERMUTATIONS
from secateurs._structure.sites import Site, find_layers
from secateurs._structure.tails import tail_of
from secateurs._structure.trace import Node

# Rough nanoseconds, of which only the ratios matter.
_PER_OPERATOR = {"onnxruntime": 1500, "torch": 6000}
_PER_CALL = 10_000
_PER_ELEMENT = 0.4
_PER_MAC = 0.03
_LEAST_OUTSIDE_LAYERS = 0.03
_THIN_LAYERS = 0.1  # their kernels are less efficient
_FUSED = ("batch_norm", "add", "relu", "hardtanh")


@dataclass(frozen=True)
class Latency:
    """What has been measured of the original on its target."""

    total_ms: float
    table: Table
    kernels: dict[str, list[Kernel]]  # by layer, one for each use
    runtime: str
    scale: float  # of the timed inputs, to the recorded ones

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
        varying = analysis.trace.varying
        for node in analysis.trace.nodes:
            if node in timed or is_identity(node.op) or varying.isdisjoint(node.outputs):
                continue
            yield _PER_OPERATOR[self.runtime], presence(analysis, node)
            yield from mac_terms(analysis, node, _PER_MAC * self.scale)
            if not node.op.is_view or node.name in PERMUTATIONS:
                moved = filter(varying.__contains__, (*node.outputs, node.inputs[0]))
                largest = max(moved, key=lambda value: value.bytes)
                yield size_term(analysis, node, largest, _PER_ELEMENT * self.scale)


def measure_latency(
    analysis: Analysis, original: Deployment, total_ms: float, in_int8: Collection[str] = ()
) -> Latency:
    layers = find_layers(record(analysis.plain_model, original.call))
    kernels = {
        key: [replace(_kernel(site), int8=key in in_int8) for site in sites]
        for key, sites in layers.items()
    }
    everything = [each for uses in kernels.values() for each in uses if math.prod(each.input_shape)]
    table = latency_table(everything, original.target)
    timed, recorded = (
        sum(tensor.numel() for tensor in trees.tensors(call))
        for call in (original.call, analysis.call)
    )
    return Latency(total_ms, table, kernels, original.target.runtime, timed / max(recorded, 1))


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
