"""The costs that can be counted from shapes.

Each is a function of `Analysis.sizes`: the groups' widths, then 1 or 0 for each branch.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from secateurs._costs.polynomial import Cost, Length, Term
from secateurs._data.models import count_parameters
from secateurs._structure.analysis import Analysis
from secateurs._structure.labels import Axis
from secateurs._structure.trace import Node, Value

# What it takes to move one number through memory, and to start a layer, in the time of a
# multiply-add on a CPU.
_PER_ACTIVATION = 20
_PER_WEIGHT = 8
_PER_LAYER = 200_000


def macs(analysis: Analysis) -> Cost:
    """Multiply-adds for one example, in convolutions, matrix products and attention."""
    return _cost(analysis, list(_mac_terms(analysis)))


def parameters(analysis: Analysis) -> Cost:
    trace = analysis.trace
    terms = [_weight(analysis, value, 1) for value in trace.weights if value in trace.parameters]
    rest = count_parameters(analysis.model) - _cost(analysis, terms)(analysis.sizes)
    return _cost(analysis, [*terms, (rest, [])])


def weight_bytes(analysis: Analysis) -> Cost:
    weights = analysis.trace.weights
    return _cost(analysis, [_weight(analysis, value, value.dtype.itemsize) for value in weights])


def effort(analysis: Analysis, batch_size: int) -> Cost:
    """A guide to where the time goes, for one example. Only measurement says how much there is."""
    terms = list(_mac_terms(analysis))
    for site in (site for sites in analysis.layers.values() for site in sites):
        present = _presence(analysis, site.node)
        terms += [
            (_PER_ACTIVATION / analysis.call.size, _lengths(analysis, site.output) + present),
            (_PER_WEIGHT / batch_size, _lengths(analysis, site.weight) + present),
            (_PER_LAYER / batch_size, present),
        ]
    return _cost(analysis, terms)


def _cost(analysis: Analysis, terms: Sequence[Term]) -> Cost:
    return Cost(terms, len(analysis.sizes))


def _mac_terms(analysis: Analysis) -> Iterator[Term]:
    for node, facts in analysis.flow.facts.items():
        for factor, axes in facts.macs:
            lengths = [_length(analysis, len(labels), labels) for labels in axes]
            yield factor / analysis.call.size, lengths + _presence(analysis, node)


def _weight(analysis: Analysis, value: Value, factor: float) -> Term:
    users = analysis.trace.users.get(value)
    number = analysis.branch_of.get(users[0]) if users else None
    goes = number is not None and analysis.branches[number].holds(analysis.trace.weights[value])
    return factor, _lengths(analysis, value) + (
        _presence(analysis, users[0]) if users and goes else []
    )


def _presence(analysis: Analysis, node: Node) -> list[Length]:
    """A factor that is 0 once the node's branch is gone."""
    if node not in analysis.branch_of:
        return []
    return [Length(0, ((len(analysis.coupling.groups) + analysis.branch_of[node], 1),))]


def _lengths(analysis: Analysis, value: Value) -> list[Length]:
    return [
        _length(analysis, *axis)
        for axis in zip(value.shape, analysis.flow.axes[value], strict=True)
    ]


def _length(analysis: Analysis, length: int, labels: Axis) -> Length:
    if labels is None:
        return Length(length)
    groups, counts = np.unique(analysis.coupling.group_of_label[labels], return_counts=True)
    per_unit = counts[groups >= 0] // analysis.coupling.widths[groups[groups >= 0]]
    return Length(counts[groups < 0].sum(), tuple(zip(groups[groups >= 0], per_unit, strict=True)))
