"""secateurs probe"""

from pathlib import Path
from typing import Any

from torch import nn

from secateurs._api.probe import write_probe
from secateurs._cli.arguments import ProbeArguments
from secateurs._cli.commands.common import example_inputs, names_in, read_options
from secateurs._cli.console import CommandOutput
from secateurs._data.calls import as_call
from secateurs._errors import SecateursError
from secateurs._inputs.models import Models, open_module
from secateurs._methods.registry import read_methods
from secateurs._progress import Progress
from secateurs._store import folder
from secateurs._store.replace import replacing

_CHECKED_EXAMPLES = 8


def run(given: ProbeArguments) -> CommandOutput:
    output: Path = given.output
    if output.exists() and not folder.is_empty(output):
        raise SecateursError(f"'{output}' exists. Choose a new or an empty folder.")
    folder.require_writable(output)
    methods = read_methods(names_in(given.methods))
    model, models = open_module(given.model, read_options(given))
    calls = _calls(model, models, given)
    with replacing(output) as staging:
        write_probe(model, calls, methods, staging, Progress(not given.quiet))
    return CommandOutput(
        f"Copy {output} to the other machine, and run there:\n"
        f"  python {output.name}/on_device.py profile --threads N\n"
        "Then give shrink the profile.json that it writes, as --profile."
    )


def _calls(model: nn.Module, models: Models, given: ProbeArguments) -> list[Any]:
    """Return the batch to time, followed by single examples on which outputs are compared."""
    several = as_call(example_inputs(models, given, _CHECKED_EXAMPLES), model, None)
    timed = as_call(example_inputs(models, given, given.batch_size), model, None)
    calls = [timed.resized(given.batch_size), *(several.rows([n]) for n in range(several.size))]
    return [each.kwargs or each.args for each in calls]
