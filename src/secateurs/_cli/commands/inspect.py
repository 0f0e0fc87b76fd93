"""secateurs inspect"""

from typing import Any

from secateurs._api.analysed import analyse_inputs
from secateurs._api.inspect import Structure
from secateurs._audit.costs.timed import counted
from secateurs._cli.arguments import InspectArguments
from secateurs._cli.commands.common import example_inputs, read_options
from secateurs._cli.console import CommandOutput
from secateurs._data.isolation import isolated
from secateurs._graph.rules.groups import Group
from secateurs._inputs.models import open_module
from secateurs._methods.registry import METHODS


def run(given: InspectArguments) -> CommandOutput:
    model, models = open_module(given.model, read_options(given))
    inputs = example_inputs(models, given, 1)
    with isolated():
        analysis = analyse_inputs(model, inputs, None, given.protect or None)
        counts = counted(analysis.model, analysis.call)
        figures = {
            "macs": counts.macs,
            "params": counts.params,
            "inputs": analysis.example.describe(),
            "groups": [*map(_described, analysis.coupling.groups)],
            "pinned": [*map(_described, analysis.coupling.pinned)],
            "branches": [list(branch.modules) for branch in analysis.branches],
            "obstacles": {
                each.name: each.obstacle(analysis) for each in METHODS if each.reduces_input
            },
        }
        return CommandOutput(f"Inputs: {figures['inputs']}\n{Structure(analysis)}", figures)


def _described(group: Group) -> dict[str, Any]:
    shape = {"name": group.name, "channels": int(group.channels), "units": int(group.width)}
    pin = {"reason": group.pin.reason, "source": group.pin.source} if group.pin else {}
    return shape | {"layers": [*group.makers, *group.readers]} | pin
