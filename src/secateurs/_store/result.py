"""What `prune` and `shrink` return."""

import hashlib
import shutil
import warnings
from collections.abc import Callable
from functools import reduce
from os import PathLike
from pathlib import Path

from torch import nn

from secateurs._audit.report import Report, with_note, without_measurements
from secateurs._data.calls import Call
from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy, weights_file
from secateurs._errors import SecateursError, summarise
from secateurs._runtimes.export import Export, ExportError, export
from secateurs._store import folder, plan_file
from secateurs._structure.plan import Plan, fits_result

_NO_LONGER_QUANTIZED = (
    "The weights changed after the cut, so model.onnx holds them as floats and is no longer "
    "quantized. To quantize them, shrink the trained model again."
)


class Result:
    """A smaller model, with what was cut and what that cost.

    Attributes:
        model: An instance of the original's class, in eval mode, with smaller tensors.
        plan: What was taken out.
        report: The figures before and after.
    """

    def __init__(
        self, model: nn.Module, plan: Plan, report: Report, call: Call, exported: Export | None
    ) -> None:
        plan_file.attach(model, plan)
        self.model, self.plan, self.report = model, plan, report
        self._call, self._exported = call, exported
        self._is_saved_elsewhere = False
        self._measured_weights = hashlib.sha256(weights_file(model)).digest()

    def __repr__(self) -> str:
        return f"Result({type(self.model).__name__}, {self.plan!r})\n{self.report!r}"

    def save(self, path: str | PathLike[str]) -> None:
        """Write the weights, the plan, `model.onnx` and the report into a folder.

        An earlier result there is replaced in one step. If `model` has been trained since the cut,
        its present weights are saved, and the report loses the figures that no longer hold. If the
        model does not export to ONNX, the rest is saved, with a warning. Of several processes
        that shared the work, only the first writes.
        """
        save_with(self, Path(path), lambda _: None)


def save_with(result: Result, path: Path, add_files: Callable[[Path], None]) -> None:
    """What `add_files` puts in the folder appears in the same step as the result."""
    if result._is_saved_elsewhere:
        return
    if not fits_result(result.plan, result.model):
        raise SecateursError(
            "The model's layers have changed since the cut, so its plan could not rebuild it. "
            "Change the original's layers first, and then cut it."
        )
    try:
        with isolated(), folder.replacing(path) as staging:
            add_files(staging)
            shortfalls = _write(result, staging)
    except OSError as error:
        raise SecateursError(f"The result could not be saved to '{path}': {error}") from error
    # Only now, because a filter may turn a warning into an error.
    for shortfall in shortfalls:
        warnings.warn(shortfall, stacklevel=3)


def _write(result: Result, staging: Path) -> list[str]:
    """Returns what the user must be warned of."""
    weights = weights_file(result.model)
    (staging / folder.WEIGHTS).write_bytes(weights)
    (staging / folder.PLAN).write_text(plan_file.to_json(result.plan), encoding="utf-8")
    report, exported, shortfalls = result.report, result._exported, []
    if hashlib.sha256(weights).digest() != result._measured_weights:
        if report.to_dict().get("compression", {}).get("quantization"):
            shortfalls.append(_NO_LONGER_QUANTIZED)
        report, exported = without_measurements(report), None
    del weights
    try:
        for file in (exported := exported or export(own_copy(result.model), result._call)).files:
            shutil.copyfile(file, staging / file.name)
    except ExportError as error:
        shortfalls.append(f"{error} There is no model.onnx.")
    report = reduce(with_note, shortfalls, report)
    for name in (folder.REPORT, folder.PAGE):
        try:
            report.save(staging / name)
        except Exception as error:  # whatever the cause, it must not cost the weights
            (staging / name).unlink(missing_ok=True)
            shortfalls.append(f"The result was saved without {name} ({summarise(error)}).")
    return shortfalls
