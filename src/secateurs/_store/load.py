"""Loading a saved result: its plan and weights are applied to a fresh instance of the original."""

from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast, overload

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from secateurs._data.checksum import CHECKSUM_KEY, checksum
from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy, stored_tensors
from secateurs._errors import SecateursError, summarise
from secateurs._graph.onnx.graph import as_module
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.plan import Cut, Plan, Shapes, fits_result, state_shapes
from secateurs._graph.surgery.precision import read_precision
from secateurs._store import folder, plan_file

Model = TypeVar("Model", bound=nn.Module)

_MAX_PLAN_BYTES = 200e6
_MAX_CUTS = 1000
_MAX_TUPLE_LENGTH = 1000


@overload
def load(path: str | PathLike[str], model: Model) -> Model: ...
@overload
def load(path: str | PathLike[str], model: str | PathLike[str]) -> nn.Module: ...
def load(path: str | PathLike[str], model: Any) -> Any:
    """Rebuild a saved result. Nothing in the folder is unpickled, imported or run.

    Args:
        path: A folder that `Result.save` wrote.
        model: An instance of the original, uncut class. Its weights do not matter, and it is not
            changed. Or the path of the ONNX file that was shrunk.

    Returns:
        The small model, in eval mode, on the device and in the floating type of `model`. A result
        in bfloat16, float16 or float8 computes in that, but takes and returns that type.
    """
    small = rebuilt(Path(path), as_module(model), None)
    return read_precision(folder.current(Path(path))).apply(small)


def rebuilt(path: Path, model: Model, done: Plan | None) -> Model:
    """`done` is the part of the saved plan that the model has been through already."""
    plan, weights = _read(folder.current(path))
    with isolated():
        small = own_copy(model)
        shapes = done._original_shapes if done else state_shapes(small)
        if difference := _first_difference(plan._original_shapes, shapes):
            raise SecateursError(
                f"This is not the model that '{path}' was cut from: {difference}. "
                "Pass a fresh instance of the original, uncut model."
            )
        try:
            for cut in plan._cuts[len(done._cuts) if done else 0 :]:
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
        if not _is_consistent(plan, small):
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
        if not (where / folder.WEIGHTS).is_file():
            raise SecateursError(
                f"'{where}' has no {folder.WEIGHTS}, which deploy_only leaves out. Run its "
                "runtime's file as its README.md says, or save it again without that option."
            )
        if (where / folder.PLAN).stat().st_size > _MAX_PLAN_BYTES:
            raise SecateursError(f"The plan in '{where}' is over {_MAX_PLAN_BYTES / 1e6:.0f} MB.")
        plan = plan_file.from_json((where / folder.PLAN).read_bytes())
        if len(plan._cuts) > _MAX_CUTS:
            raise SecateursError(f"The plan in '{where}' has over {_MAX_CUTS:,} cuts.")
        return plan, _read_weights(where / folder.WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise SecateursError(
            f"'{where}' is not a whole saved result: {summarise(error)}"
        ) from error


def _read_weights(file: Path) -> dict[str, Tensor]:
    """Read the tensors, and verify them if the file has a checksum. Version 0.1 wrote none."""
    with safe_open(file, "pt") as opened:
        names, expected = opened.keys(), (opened.metadata() or {}).get(CHECKSUM_KEY)
        weights = {name: opened.get_tensor(name) for name in names}
    if expected is not None and checksum(weights) != expected:
        raise SecateursError(
            f"The weights in '{file}' are corrupt: they do not match the checksum that was saved "
            "with them. Copy the file again, or save the result again."
        )
    return weights


def _require_inside(cut: Cut, model: nn.Module) -> None:
    """Check that the cut names only the model's own modules, and has plausible numbers.

    A path could otherwise follow any attribute, such as a class attribute that all copies share.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    for path in (*(name.rpartition(".")[0] for name in cut.kept), *cut.placeholders):
        if path not in modules:
            raise KeyError(path)
    if any(length > _MAX_TUPLE_LENGTH for _, length in cut.placeholders.values()):
        raise ValueError("a placeholder returns too many values")
    if any(value >= 2**31 for value in cut.integers.values()):
        raise ValueError("an integer is larger than any size")


def _is_consistent(plan: Plan, model: nn.Module) -> bool:
    """Return whether `kept` and `removed`, which a later cut builds on, agree with the cuts."""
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
