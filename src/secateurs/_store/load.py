"""Applying a saved result to a fresh instance of the original."""

from os import PathLike
from pathlib import Path
from typing import TypeVar, cast

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy, stored_tensors
from secateurs._errors import SecateursError, summarise
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.plan import Cut, Plan, Shapes, fits_result, state_shapes
from secateurs._store import folder, plan_file

Model = TypeVar("Model", bound=nn.Module)

_LARGEST_PLAN = 200e6
_MOST_CUTS = 1000
_LONGEST_TUPLE = 1000


def load(path: str | PathLike[str], model: Model) -> Model:
    """Rebuild a saved result. Nothing in the folder is unpickled, imported or run.

    Args:
        path: A folder that `Result.save` wrote.
        model: An instance of the original, uncut class. Its weights do not matter, and it is not
            changed.

    Returns:
        The small model, in eval mode, on the device and in the floating type of `model`.
    """
    plan, weights = _read(folder.current(Path(path)))
    with isolated():
        small = own_copy(model)
        if difference := _first_difference(plan._original_shapes, state_shapes(small)):
            raise SecateursError(
                f"This is not the model that '{path}' was cut from: {difference}. "
                "Pass a fresh instance of the original, uncut model."
            )
        try:
            for cut in plan._cuts:
                _require_inside(cut, small)
                apply_cut(small, cut)
        except Exception as error:  # a plan that was tampered with can fail anywhere
            raise SecateursError(
                f"The plan in '{path}' does not fit this model ({summarise(error)})."
            ) from error
        saved = {key: list(tensor.shape) for key, tensor in weights.items()}
        tensors = stored_tensors(small)
        if difference := _first_difference(saved, {k: list(t.shape) for k, t in tensors.items()}):
            raise SecateursError(f"The weights in '{path}' do not fit its plan: {difference}.")
        if not _describes(plan, small):
            raise SecateursError(f"The plan in '{path}' is damaged: its parts disagree.")
        for key, tensor in tensors.items():
            if weights[key].is_floating_point() != tensor.is_floating_point():
                raise SecateursError(f"'{key}' in '{path}' has the type {weights[key].dtype}.")
            tensor.copy_(weights[key])
    plan_file.attach(small, plan)
    return cast(Model, small)


def _read(where: Path) -> tuple[Plan, dict[str, Tensor]]:
    try:
        if not folder.is_result(where):
            raise FileNotFoundError(f"it needs the files {folder.PLAN} and {folder.WEIGHTS}")
        if (where / folder.PLAN).stat().st_size > _LARGEST_PLAN:
            raise SecateursError(f"The plan in '{where}' is over {_LARGEST_PLAN / 1e6:.0f} MB.")
        plan = plan_file.from_json((where / folder.PLAN).read_bytes())
        if len(plan._cuts) > _MOST_CUTS:
            raise SecateursError(f"The plan in '{where}' has over {_MOST_CUTS:,} cuts.")
        return plan, load_file(where / folder.WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise SecateursError(
            f"'{where}' is not a whole saved result: {summarise(error)}"
        ) from error


def _require_inside(cut: Cut, model: nn.Module) -> None:
    """A path could otherwise follow any attribute, such as one of a class that copies share."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for path in (*(name.rpartition(".")[0] for name in cut.kept), *cut.placeholders):
        if path not in modules:
            raise KeyError(path)
    if any(length > _LONGEST_TUPLE for _, length in cut.placeholders.values()):
        raise ValueError("a stand-in returns too many values")
    if any(value >= 2**31 for value in cut.integers.values()):
        raise ValueError("an integer is larger than any size")


def _describes(plan: Plan, model: nn.Module) -> bool:
    """Whether `kept` and `removed`, which a later cut builds on, say what the cuts did."""
    shapes = plan._original_shapes
    in_range = all(
        key in shapes and axis < len(shapes[key]) and indices[-1] < shapes[key][axis]
        for key, axes in plan.kept.items()
        for axis, indices in axes.items()
    )
    remaining = state_shapes(model)
    gone = [key for key in shapes if key not in remaining]
    return in_range and sorted(map(str, plan.removed)) == sorted(gone) and fits_result(plan, model)


def _first_difference(saved: Shapes, given: Shapes) -> str | None:
    for key, shape in saved.items():
        if key not in given:
            return f"the model has no tensor '{key}'"
        if given[key] != shape:
            return f"the model's '{key}' has the shape {given[key]}, but {shape} was saved"
    return next(
        (f"the model has an extra tensor '{key}'" for key in given if key not in saved), None
    )
