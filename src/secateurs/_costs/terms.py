"""The terms that costs are made of.

A cost is a function of `Analysis.sizes`: the groups' widths, 1 or 0 for each branch, then the
density of each layer that may be factored.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from secateurs._allocate.polynomial import Cost, Length, Term
from secateurs._graph.analysis import DENSE, Analysis
from secateurs._graph.rules.labels import Axis
from secateurs._graph.trace.nodes import Node, Value


def as_cost(analysis: Analysis, terms: Iterable[Term]) -> Cost:
    return Cost(terms, len(analysis.sizes))


def mac_terms(analysis: Analysis, node: Node, each: float) -> Iterator[Term]:
    """So much for each of a node's multiply-adds."""
    for factor, axes in analysis.flow.facts[node].macs:
        lengths = [_length(analysis, len(labels), labels) for labels in axes]
        yield each * factor, lengths + presence(analysis, node) + _density(analysis, node)


def size_term(analysis: Analysis, node: Node | None, value: Value, each: float) -> Term:
    """So much for each element of a tensor, for as long as the node is there."""
    axes = zip(value.shape, analysis.flow.axes[value], strict=True)
    lengths = [_length(analysis, *axis) for axis in axes] + presence(analysis, node)
    return each, lengths + _density(analysis, value)


def presence(analysis: Analysis, node: Node | None) -> list[Length]:
    """A factor that is 0 once the node's branch is gone."""
    if node not in analysis.branch_of:
        return []
    return [Length(0, ((len(analysis.coupling.groups) + analysis.branch_of[node], 1),))]


def _density(analysis: Analysis, part: Node | Value) -> list[Length]:
    if part not in analysis.density_of:
        return []
    return [Length(0, ((analysis.density_of[part], 1 / DENSE),))]


def _length(analysis: Analysis, length: int, labels: Axis) -> Length:
    if labels is None:
        return Length(length)
    groups, counts = np.unique(analysis.coupling.group_of_label[labels], return_counts=True)
    per_unit = counts[groups >= 0] // analysis.coupling.widths[groups[groups >= 0]]
    return Length(counts[groups < 0].sum(), tuple(zip(groups[groups >= 0], per_unit, strict=True)))
