"""Naming an exported file's inputs and outputs."""

from typing import Any

from torch import nn

from secateurs._data import trees
from secateurs._data.calls import Call, positional_parameters


def input_and_output_names(
    model: nn.Module, call: Call, output: Any
) -> tuple[list[str], list[str]]:
    """Name inputs after their arguments and outputs after their keys, numbering duplicates."""
    parameters = positional_parameters(model, call.forward)
    arguments = [each.name for each in parameters if each.kind != each.VAR_POSITIONAL]
    inputs = []
    for (kind, place, *inner), _ in trees.located(call):
        if kind == "args":
            place = arguments[int(place)] if int(place) < len(arguments) else "input"
        inputs.append(_keys(inner) or str(place))
    outputs = [_keys(path) or "output" for path, _ in trees.located(output)]

    names: list[str] = []
    for stem in (*inputs, *outputs):
        name, number = stem, 0
        while name in names:
            number += 1
            name = f"{stem}_{number}"
        names.append(name)
    return names[: len(inputs)], names[len(inputs) :]


def _keys(path: Any) -> str:
    return "_".join(key for key in path if isinstance(key, str))
