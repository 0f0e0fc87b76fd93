"""Showing what can be cut."""

from os import PathLike
from typing import Any

from torch import nn

from secateurs._api.analysed import analyse_inputs
from secateurs._data.calls import Forward
from secateurs._data.isolation import isolated
from secateurs._graph.analysis import Analysis
from secateurs._graph.experts import with_experts
from secateurs._graph.onnx.graph import as_module
from secateurs._graph.protection import Protect
from secateurs._methods.costs import counts
from secateurs._methods.costs.terms import CostTerms, group_effects
from secateurs._methods.registry import METHODS
from secateurs._report.groups import groups_table, pinned_table
from secateurs._report.tables import count


class Structure:
    """A model's groups of coupled channels. It prints as a table."""

    def __init__(self, analysis: Analysis) -> None:
        coupling = analysis.coupling
        terms = CostTerms(analysis, group_effects(analysis))
        macs, params = counts.macs(terms), counts.parameters(terms)
        parts = [
            f"{type(analysis.model).__name__}: {count(params(terms.whole))} parameters, "
            f"{count(macs(terms.whole))} MACs an example. "
            f"Groups that can be cut: {len(coupling.groups)}. Pinned: {len(coupling.pinned)}."
        ]
        if coupling.groups:
            savings = zip(macs.slopes(terms.whole), params.slopes(terms.whole), strict=True)
            parts.append(groups_table(coupling.groups, list(savings)))
        if analysis.branches:
            names = "\n".join(f"  {', '.join(branch.modules)}" for branch in analysis.branches)
            parts.append(f"Residual branches that shrink may try to remove whole:\n{names}")
        if coupling.pinned:
            parts.append(pinned_table(coupling.pinned))
        reducing = (each for each in METHODS if each.reduces_input)
        lines = (f"  {m.name}: {_suitability(m.obstacle(analysis))}" for m in reducing)
        parts.append("\n".join(["Methods that work on less data:", *lines]))
        self._text = "\n\n".join(parts)

    def __repr__(self) -> str:
        return self._text


def _suitability(obstacle: str | None) -> str:
    return f"does not apply, because {obstacle}" if obstacle else "applies."


def inspect(
    model: nn.Module | str | PathLike[str],
    inputs: Any,
    *,
    forward: Forward | None = None,
    protect: Protect = None,
) -> Structure:
    """Find the channels that can be cut, what they cost, and why the others cannot.

    Args:
        model: Any module, or the path of an ONNX file. It is not changed.
        inputs: One call's arguments: a tensor, a tuple or list of them, or a mapping of keywords.
        forward: A function of the model and the inputs, which returns the outputs that matter.
        protect: Modules, or patterns of their names, whose tensors stay whole.
    """
    with isolated():
        return Structure(with_experts(analyse_inputs(as_module(model), inputs, forward, protect)))
