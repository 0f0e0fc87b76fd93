"""The result that `prune` and `shrink` return, and how it is saved."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateurs._data.calls import Call, Forward, as_call
from secateurs._data.isolation import isolated, quiet
from secateurs._data.models import own_copy, save_weights, weights_checksum
from secateurs._data.scratch import explaining_full_disk
from secateurs._errors import SecateursError, summarise
from secateurs._graph.surgery.plan import Plan, fits_result, state_shapes
from secateurs._report.figures import Figures
from secateurs._report.report import Report, figures_of, with_note, without_measurements
from secateurs._runtimes.protocol import Artifact, ExportError
from secateurs._runtimes.registry import open_runtime
from secateurs._runtimes.saving import Saved, SaveOptions, Usage
from secateurs._runtimes.target import Target
from secateurs._runtimes.workload import Workload
from secateurs._store import folder, plan_file
from secateurs._store.libraries import (
    pooling_of,
    pretrained_part,
    write_config,
    write_pooling,
)
from secateurs._store.readme import write_readme
from secateurs._store.replace import replacing

_NO_LONGER_QUANTIZED = (
    "The weights changed after the cut, so model.onnx holds them as floats and is no longer "
    "quantized. To quantize them, shrink the trained model again."
)
_IN_TORCH = Usage(
    "For PyTorch, in float, with the model that was shrunk as `original`:",
    "import secateurs\n\nmodel = secateurs.load(folder, original)",
)


class Result:
    """A smaller model, with what was cut and what that cost.

    Attributes:
        model: An instance of the original's class, in eval mode, with smaller tensors.
        plan: What was taken out.
        report: The figures before and after.
        tokenizer: The one that was given, if any. After "vocabulary", it avoids dropped tokens.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        report: Report,
        artifact: Artifact,
        tokenizer: Any = None,
    ) -> None:
        plan_file.attach(model, plan)
        self.model, self.plan, self.report, self.tokenizer = model, plan, report, tokenizer
        self._artifact, self._pooling = replace(artifact, model=model), pooling_of(model)
        self._measured_weights, self._is_saved_elsewhere = weights_checksum(model), False

    def __repr__(self) -> str:
        return f"Result({type(self.model).__name__}, {self.plan!r})\n{self.report!r}"

    def save(
        self,
        path: str | PathLike[str],
        *,
        inputs: Any = None,
        forward: Forward | None = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        opset: int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the weights, the plan, `model.onnx` and the report into a folder.

        An earlier result there is replaced, and your own files in the folder are left as they are.
        If `model` has been trained since the cut, its present weights are saved, and the report
        loses the figures that no longer hold. If the model does not export to ONNX, the rest is
        saved, with a warning. For a target that generates, the runtime's own files take the place
        of `model.onnx`, and there are no options. Of several processes that shared the work, only
        the first writes.

        Args:
            path: The folder.
            inputs: The arguments of another call for `model.onnx` to hold, such as one step of a
                recurrent model with its state.
            forward: How to make that call. By default the model is called with `inputs`.
            input_names: Names for the inputs of `model.onnx`, in their order.
            output_names: Names for its outputs, in their order.
            opset: The version of ONNX's operators, if not the exporter's own.
            metadata: Entries for the file's metadata. Each value is written as its `str`.
        """
        call = None if inputs is None else as_call(inputs, self.model, forward)
        if call is None and forward is not None:
            call = replace(self._artifact.call, forward=forward)
        metadata = {} if metadata is None else metadata
        save_options = SaveOptions(input_names, output_names, opset, metadata, call)
        save_with(self, Path(path), lambda _: None, save_options)


def unmeasured_result(model: nn.Module, plan: Plan, report: Report, example: Call) -> Result:
    """Return a result that has no runtime's file yet."""
    artifact = open_runtime(Target(runtime="torch")).build(model, Workload([example]))
    return Result(model, plan, report, artifact)


def save_with(
    result: Result,
    path: Path,
    add_files: Callable[[Path], None],
    save_options: SaveOptions | None = None,
    overwrite: bool = True,
) -> None:
    """Save the result together with the files that `add_files` writes into a given folder."""
    if result._is_saved_elsewhere:
        return
    if not fits_result(result.plan, result.model):
        raise SecateursError(
            "The model's layers have changed since the cut, so its plan could not rebuild it. "
            "Change the original's layers first, and then cut it."
        )
    problems: list[str] = []
    with isolated():
        try:
            with replacing(path, overwrite, problems.append) as staging:
                add_files(staging)
                problems += _write(result, staging, save_options or SaveOptions())
        except OSError as error:
            raise SecateursError(f"The result could not be saved to '{path}': {error}") from error
    # Only after the save, because a filter may turn a warning into an error.
    for problem in problems:
        warnings.warn(problem, stacklevel=3)


def _write(result: Result, staging: Path, save_options: SaveOptions) -> list[str]:
    """Write the result's files, and return the warnings for the user."""
    saved_weights = save_weights(result.model, staging / folder.WEIGHTS)
    (staging / folder.PLAN).write_text(plan_file.to_json(result.plan), encoding="utf-8")
    write_config(result.model, staging, _fits_config(result))
    if result._pooling:
        write_pooling(result._pooling, staging)
    is_wrapper = pretrained_part(result.model) not in (None, result.model)
    tokenizer = result.tokenizer or (
        getattr(result.model, "tokenizer", None) if is_wrapper else None
    )
    if tokenizer is not None and hasattr(tokenizer, "save_pretrained"):
        # `AutoTokenizer` looks in the folder itself, and the command line in the subfolder.
        for place in (staging, staging / folder.PROCESSOR):
            tokenizer.save_pretrained(place)
    is_changed = saved_weights != result._measured_weights
    report, problems, saved = result.report, [], Saved()
    if is_changed:
        problems += [_NO_LONGER_QUANTIZED] * bool(result._artifact.quantization)
        report = without_measurements(report)
    try:
        with explaining_full_disk():  # an export writes to TMPDIR, and not to this folder
            artifact = replace(result._artifact, model=result.model)
            artifact = artifact.with_model(own_copy(result.model)) if is_changed else artifact
            saved = artifact.save(staging, replace(save_options, pooling=result._pooling))
    except ExportError as error:
        problems.append(f"{error} There is no {result._artifact.file_name}.")
    figures = figures_of(report)
    if saved.size and figures.candidate.size_mb:
        report = _with_size(figures, saved.size / 1e6, problems)
    report = reduce(with_note, [x for x in saved.notes if x not in figures.notes], report)
    problems += write_readme(staging, ["# A model shrunk by secateurs"], [*saved.usage, _IN_TORCH])
    report = reduce(with_note, problems, report)
    for name in (folder.REPORT, folder.PAGE):
        try:
            report.save(staging / name)
        except Exception as error:  # a failed report must not lose the weights
            (staging / name).unlink(missing_ok=True)
            problems.append(f"The result was saved without {name} ({summarise(error)}).")
    return problems


def _fits_config(result: Result) -> bool:
    """Whether the model's config builds a model that has just these tensors, and no reduction."""
    model: Any = result.model
    if pretrained_part(model) is not model or any(
        cut.placeholders
        or cut.ranks
        or not all(getattr(x, "renumbered", False) for x in cut.reductions)
        for cut in result.plan._cuts
    ):
        return False
    if not result.plan.kept:
        return True
    try:
        with torch.device("meta"), quiet():
            return state_shapes(type(model)(copy.deepcopy(model.config))) == state_shapes(model)
    except Exception:  # A model may refuse a config's sizes in any way.
        return False


def _with_size(figures: Figures, size_mb: float, problems: list[str]) -> Report:
    """Report the size of the saved file, which metadata or another opset may have changed."""
    limit = (figures.budget or {}).get("size_mb", size_mb)
    if (figures.candidate.size_mb or 0) <= limit < size_mb:
        figures = replace(figures, budget_met=False)
        problems.append(f"As saved, model.onnx takes {size_mb:g} MB, more than the budget.")
    return Report(replace(figures, candidate=replace(figures.candidate, size_mb=size_mb)))
