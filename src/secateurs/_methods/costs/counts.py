"""The costs that follow from shapes alone."""

from secateurs._data.models import count_parameters
from secateurs._methods.costs.terms import CostTerms
from secateurs._search.polynomial import Cost


def macs(terms: CostTerms) -> Cost:
    """Count the multiply-adds for one example, in convolutions, matrix products and attention."""
    each, nodes = 1 / terms.analysis.call.size, terms.analysis.trace.nodes
    return terms.cost(term for node in nodes for term in terms.per_mac(node, each))


def parameters(terms: CostTerms) -> Cost:
    trace = terms.analysis.trace
    used = [terms.per_element(value, 1) for value in trace.weights if value in trace.parameters]
    unused = count_parameters(terms.analysis.model) - terms.cost(used)(terms.whole)
    return terms.cost([*used, (unused, [])])


def weight_bytes(terms: CostTerms) -> Cost:
    weights = terms.analysis.trace.weights
    return terms.cost(terms.per_element(value, value.dtype.itemsize) for value in weights)
