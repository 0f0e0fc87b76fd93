"""Finding the inputs and outputs of a module or an ONNX file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from torch import Tensor, nn

from secateurs._data.calls import Call, as_call, positional_parameters
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError, summarise
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.openvino.session import CompiledModel
from secateurs._runtimes.target import Target

Runnable = nn.Module | Path


class InputsRejected(SecateursError):
    """The model does not take these inputs."""


@dataclass(frozen=True)
class DeclaredInput:
    shape: list[int | None]  # None for a dynamic axis
    dtype: np.dtype


def declared_inputs(file: Path) -> dict[str, DeclaredInput]:
    try:
        if file.suffix.lower() == ".xml":
            graph = CompiledModel(file, None).as_graph()
        else:
            graph = onnx.load(file, load_external_data=False).graph
        weights = {each.name for each in graph.initializer}
        types = {each.name: each.type.tensor_type for each in graph.input}
        inputs = {
            name: DeclaredInput(
                [dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim],
                onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type),
            )
            for name, kind in types.items()
            if name not in weights
        }
    except Exception as error:
        raise SecateursError(f"'{file}' is not a whole ONNX file ({summarise(error)}).") from error
    if not inputs:
        raise SecateursError(f"'{file}' is not an ONNX model with inputs.")
    return inputs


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
    names = list(declared_inputs(model)) if isinstance(model, Path) else []
    try:
        if isinstance(model, nn.Module):
            return call.outputs(throwaway(model))[0]
        session = Session(
            model, Target(runtime="openvino") if model.suffix.lower() == ".xml" else Target()
        )
        ordered = Call(call.args or tuple(call.kwargs[name] for name in names), {})
        fixed = next(iter(declared_inputs(model).values())).shape[:1]
        return session.outputs(ordered.resized(next(filter(None, fixed), ordered.size)))[0]
    except Exception as error:
        raise InputsRejected(
            f"The model does not take the inputs {call.describe()} ({summarise(error)})."
        ) from error
