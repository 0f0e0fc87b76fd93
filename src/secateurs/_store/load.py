"""Applying a saved result to a fresh instance of the original."""

from os import PathLike
from pathlib import Path
from typing import TypeVar, cast

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy, stored_tensors
from secateurs._errors import SecateursError, summarise
from secateurs._store import folder, plan_file
from secateurs._structure.plan import Shapes, state_shapes
from secateurs._structure.surgery import apply_cut

Model = TypeVar("Model", bound=nn.Module)


def load(path: str | PathLike[str], model: Model) -> Model:
    """Rebuild a saved result. Nothing in the folder is unpickled, imported or run.

    Args:
        path: A folder that `Result.save` wrote.
        model: An instance of the original, uncut class. Its weights do not matter, and it is not
            changed.

    Returns:
        The small model, in eval mode, on the device and in the floating type of `model`.
    """
    where = folder.current(Path(path))
    try:
        plan = plan_file.from_json((where / folder.PLAN).read_bytes())
        weights = load_file(where / folder.WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise SecateursError(f"'{path}' is not a whole saved result: {summarise(error)}") from error

    with isolated():
        small = own_copy(model)
        if difference := _first_difference(plan._original_shapes, state_shapes(small)):
            raise SecateursError(
                f"This is not the model that '{path}' was cut from: {difference}. "
                "Pass a fresh instance of the original, uncut model."
            )
        try:
            for cut in plan._cuts:
                apply_cut(small, cut)
        except (AttributeError, LookupError, RuntimeError, ValueError) as error:
            raise SecateursError(
                f"The plan in '{path}' does not fit this model ({summarise(error)})."
            ) from error
        saved = {key: list(tensor.shape) for key, tensor in weights.items()}
        tensors = stored_tensors(small)
        if difference := _first_difference(saved, {k: list(t.shape) for k, t in tensors.items()}):
            raise SecateursError(f"The weights in '{path}' do not fit its plan: {difference}.")
        for key, tensor in tensors.items():
            tensor.copy_(weights[key])
    plan_file.attach(small, plan)
    return cast(Model, small)


def _first_difference(saved: Shapes, given: Shapes) -> str | None:
    for key, shape in saved.items():
        if key not in given:
            return f"the model has no tensor '{key}'"
        if given[key] != shape:
            return f"the model's '{key}' has the shape {given[key]}, but {shape} was saved"
    return next(
        (f"the model has an extra tensor '{key}'" for key in given if key not in saved), None
    )
