"""What `prune` and `shrink` return."""

import hashlib
import shutil
import warnings
from os import PathLike
from pathlib import Path

from torch import nn

from secateurs._audit.report import Report, with_note, without_measurements
from secateurs._data.calls import Call
from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy, weights_file
from secateurs._errors import SecateursError
from secateurs._runtimes.export import Export, ExportError, export
from secateurs._store import folder, plan_file
from secateurs._structure.plan import Plan, fits_result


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
        self._measured_weights = hashlib.sha256(weights_file(model)).digest()

    def __repr__(self) -> str:
        return f"Result({type(self.model).__name__}, {self.plan!r})\n{self.report!r}"

    def save(self, path: str | PathLike[str]) -> None:
        """Write the weights, the plan, `model.onnx` and `report.json` into a folder.

        An earlier result there is replaced in one step. If `model` has been trained since the cut,
        its present weights are saved, and the report loses the figures that no longer hold. If the
        model does not export to ONNX, the rest is saved, with a warning.
        """
        if not fits_result(self.plan, self.model):
            raise SecateursError(
                "The model's layers have changed since the cut, so its plan could not rebuild it. "
                "Change the original's layers first, and then cut it."
            )
        try:
            with isolated(), folder.replacing(Path(path)) as staging:
                self._write(staging)
        except OSError as error:
            raise SecateursError(f"The result could not be saved to '{path}': {error}") from error

    def _write(self, staging: Path) -> None:
        weights = weights_file(self.model)
        (staging / folder.WEIGHTS).write_bytes(weights)
        (staging / folder.PLAN).write_text(plan_file.to_json(self.plan), encoding="utf-8")
        report, exported = self.report, self._exported
        if hashlib.sha256(weights).digest() != self._measured_weights:
            report, exported = without_measurements(report), None
        try:
            for file in (exported := exported or export(own_copy(self.model), self._call)).files:
                shutil.copyfile(file, staging / file.name)
        except ExportError as error:
            note = f"{error} There is no model.onnx."
            warnings.warn(note, stacklevel=3)
            report = with_note(report, note)
        report.save(staging / folder.REPORT)
