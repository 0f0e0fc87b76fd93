"""One rule for each kind of operator: how its output's channels follow from its inputs'."""

from secateurs._graph.rules.operators import (  # noqa: F401  (importing them registers their rules)
    elementwise,
    indexing,
    layers,
    pieces,
    reductions,
    reshapes,
    spatial,
)
from secateurs._graph.rules.operators.elementwise import IDENTITIES
from secateurs._graph.rules.operators.step import Axes, Facts, RuleStep, rule_for

__all__ = ["IDENTITIES", "Axes", "Facts", "RuleStep", "rule_for"]
