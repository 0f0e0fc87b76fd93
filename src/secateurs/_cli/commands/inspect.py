"""secateurs inspect"""

from types import SimpleNamespace
from typing import Any

from secateurs._api.inspect import Structure
from secateurs._cli.commands.common import example_inputs
from secateurs._cli.console import Outcome
from secateurs._data.isolation import isolated
from secateurs._graph.rules.groups import Group
from secateurs._inputs.models import open_module
from secateurs._inputs.options import ReadOptions
from secateurs._pipeline.common import analyse_inputs, counted


def run(given: SimpleNamespace) -> Outcome:
    model, models = open_module(given.model, ReadOptions.among(given))
    inputs = example_inputs(models, given, 1)
    with isolated():
        analysis = analyse_inputs(model, inputs, None, given.protect or None)
        figures = counted(analysis, analysis.sizes, analysis.model) | {
            "inputs": analysis.example.describe(),
            "groups": [*map(_described, analysis.coupling.groups)],
            "pinned": [*map(_described, analysis.coupling.pinned)],
            "branches": [list(branch.modules) for branch in analysis.branches],
        }
        return Outcome(f"Inputs: {figures['inputs']}\n{Structure(analysis)}", figures)


def _described(group: Group) -> dict[str, Any]:
    shape = {"name": group.name, "channels": int(group.channels), "units": int(group.width)}
    pin = {"reason": group.pin.reason, "source": group.pin.source} if group.pin else {}
    return shape | {"layers": [*group.makers, *group.readers]} | pin
