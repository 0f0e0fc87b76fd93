"""The costs that can be counted from shapes."""

from collections.abc import Iterator, Sequence

import numpy as np

from secateurs._costs.polynomial import Cost, Length, Term
from secateurs._data.models import count_parameters
from secateurs._structure.analysis import Analysis
from secateurs._structure.labels import Axis
from secateurs._structure.trace import Value

# What it takes to move one number through memory, in the time of a multiply-add on a CPU.
_PER_ACTIVATION = 20
_PER_WEIGHT = 8


def macs(analysis: Analysis) -> Cost:
    """Multiply-adds for one example, in convolutions, matrix products and attention."""
    return _cost(analysis, list(_mac_terms(analysis)))


def parameters(analysis: Analysis) -> Cost:
    used = analysis.trace.parameters
    terms = [_elements(analysis, value, 1) for value in analysis.trace.weights if value in used]
    rest = count_parameters(analysis.model) - _cost(analysis, terms)(analysis.coupling.widths)
    return _cost(analysis, [*terms, (rest, [])])


def weight_bytes(analysis: Analysis) -> Cost:
    weights = analysis.trace.weights
    return _cost(analysis, [_elements(analysis, value, value.dtype.itemsize) for value in weights])


def effort(analysis: Analysis, batch_size: int) -> Cost:
    """A guide to where the time goes, for one example. Only measurement says how much there is."""
    terms = list(_mac_terms(analysis))
    for sites in analysis.layers.values():
        for site in sites:
            terms.append(_elements(analysis, site.output, _PER_ACTIVATION / analysis.call.size))
            terms.append(_elements(analysis, site.weight, _PER_WEIGHT / batch_size))
    return _cost(analysis, terms)


def _cost(analysis: Analysis, terms: Sequence[Term]) -> Cost:
    return Cost(terms, len(analysis.coupling.groups))


def _mac_terms(analysis: Analysis) -> Iterator[Term]:
    for facts in analysis.flow.facts.values():
        for factor, axes in facts.macs:
            yield factor / analysis.call.size, [_length(analysis, len(a), a) for a in axes]


def _elements(analysis: Analysis, value: Value, factor: float) -> Term:
    axes = zip(value.shape, analysis.flow.axes[value], strict=True)
    return factor, [_length(analysis, length, labels) for length, labels in axes]


def _length(analysis: Analysis, length: int, labels: Axis) -> Length:
    if labels is None:
        return Length(length)
    coupling = analysis.coupling
    groups, counts = np.unique(coupling.group_of[coupling.unit_of[labels]], return_counts=True)
    pairs = [
        (int(g), count // coupling.widths[g])
        for g, count in zip(groups, counts, strict=True)
        if g >= 0
    ]
    return Length(counts[groups < 0].sum(), tuple(pairs))
