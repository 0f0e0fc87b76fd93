"""secateurs measure"""

from dataclasses import asdict
from typing import Any

from torch import nn

from secateurs._api.measure import measure
from secateurs._cli.arguments import MeasureArguments
from secateurs._cli.commands.common import example_inputs, read_options
from secateurs._cli.console import CommandOutput
from secateurs._cli.settings import target_of
from secateurs._data.calls import as_call
from secateurs._inputs.models import Models, open_models
from secateurs._progress import Progress
from secateurs._report.tables import table
from secateurs._runtimes.registry import default_target, generating_target
from secateurs._runtimes.timing import Timing


def run(given: MeasureArguments) -> CommandOutput:
    target = target_of(given)
    models = open_models(given.models, read_options(given, given.models), target.runtime)
    if generating := generating_target(models.each, target):
        target, described = generating, f"one new token after a prompt of {target.prompt_tokens}"
        inputs = _encoder_inputs(models, given) if given.data else None
    else:
        target = default_target(models.each, target)
        inputs = example_inputs(models, given, target.batch_size)
        call = as_call(inputs, nn.Module(), None)
        described = (call.resized(target.batch_size) if target.batch_size > 1 else call).describe()
    Progress(not given.quiet).say("Timing the models in turns")
    timed = list(zip(given.models, measure(models.each, inputs, target=target), strict=True))

    header = "Model", "Median ms", "p95 ms", "Speed-up", "95% interval"
    threads = f"{target.threads or 'default'} threads"
    text = f"Inputs: {described}, on {target.runtime}, {target.device}, {threads}\n"
    return CommandOutput(
        text + table(header, [(name, *_cells(each)) for name, each in timed], numeric=(1, 2, 3)),
        [
            {"model": name, "inputs": described, **asdict(each), "noisy": each.noisy}
            for name, each in timed
        ],
    )


def _encoder_inputs(models: Models, given: MeasureArguments) -> dict[str, Any]:
    inputs = example_inputs(models, given, 1)
    return {name: each for name, each in inputs.items() if name.startswith("input_")}


def _cells(timing: Timing) -> tuple[str, ...]:
    low, high = timing.speedup_interval
    interval = f"{low:.2f} to {high:.2f}{' (noisy)' if timing.noisy else ''}"
    return f"{timing.latency_ms:.3f}", f"{timing.p95_ms:.3f}", f"{timing.speedup:.2f}x", interval
