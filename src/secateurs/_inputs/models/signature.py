"""Finding the inputs and outputs of a module or an ONNX file."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from secateurs._data.calls import as_call, positional_parameters
from secateurs._data.models import throwaway
from secateurs._data.sources import only_batch_size
from secateurs._errors import SecateursError, summarise
from secateurs._runtimes.registry import declared_inputs, open_file

Runnable = nn.Module | Path


class InputsRejected(SecateursError):
    """The model does not take these inputs."""


def input_names(model: Runnable) -> list[str]:
    if isinstance(model, Path):
        return list(declared_inputs(model))
    return [each.name for each in positional_parameters(model, None)]


def image_shape(model: Runnable) -> list[int | None]:
    """Return the channels, height and width, with None for those that the model leaves open."""
    if isinstance(model, Path):
        shape = next(iter(declared_inputs(model).values())).shape
        return shape[1:] if len(shape) == 4 else [None] * 3
    if (interface := getattr(model, "onnx_interface", None)) and len(
        own := interface.inputs[0].shape or ()
    ) == 4:
        return [each if isinstance(each, int) else None for each in own[1:]]
    first = next((each for each in model.modules() if isinstance(each, nn.Conv2d)), None)
    return [first.in_channels if first else None, None, None]


def first_output(model: Runnable, inputs: Any) -> Tensor:
    """Run the model once and return its first output, or raise `InputsRejected`."""
    call = as_call(inputs, nn.Module() if isinstance(model, Path) else model, None)
    try:
        module = open_file(model) if isinstance(model, Path) else throwaway(model)
        return (call.resized(n) if (n := only_batch_size(module)) else call).outputs(module)[0]
    except Exception as error:
        raise InputsRejected(
            f"The model does not take the inputs {call.describe()} ({summarise(error)})."
        ) from error
