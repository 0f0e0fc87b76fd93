"""The costs that can be counted from shapes."""

from secateurs._allocate.polynomial import Cost, Term
from secateurs._costs.terms import as_cost, mac_terms, size_term
from secateurs._data.models import count_parameters
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.nodes import Value


def macs(analysis: Analysis) -> Cost:
    """Multiply-adds for one example, in convolutions, matrix products and attention."""
    each, nodes = 1 / analysis.call.size, analysis.trace.nodes
    return as_cost(analysis, [term for node in nodes for term in mac_terms(analysis, node, each)])


def parameters(analysis: Analysis) -> Cost:
    trace = analysis.trace
    terms = [_weight(analysis, value, 1) for value in trace.weights if value in trace.parameters]
    rest = count_parameters(analysis.model) - as_cost(analysis, terms)(analysis.sizes)
    return as_cost(analysis, [*terms, (rest, [])])


def weight_bytes(analysis: Analysis) -> Cost:
    weights = analysis.trace.weights
    return as_cost(analysis, [_weight(analysis, value, value.dtype.itemsize) for value in weights])


def _weight(analysis: Analysis, value: Value, each: float) -> Term:
    users = analysis.trace.users.get(value)
    number = analysis.branch_of.get(users[0]) if users else None
    goes = number is not None and analysis.branches[number].holds(analysis.trace.weights[value])
    return size_term(analysis, users[0] if users and goes else None, value, each)
