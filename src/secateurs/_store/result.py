"""The result that `prune` and `shrink` return, and how it is saved."""

import copy
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateurs._data import trees
from secateurs._data.calls import Call, Forward, as_call, checked_outputs
from secateurs._data.devices import device_of, to_working_device
from secateurs._data.isolation import isolated, quiet
from secateurs._data.models import own_copy, save_weights, weights_checksum
from secateurs._data.scratch import Scratch, explaining_full_disk
from secateurs._errors import SecateursError, summarise
from secateurs._graph.surgery.plan import Plan, fits_result, state_shapes
from secateurs._report.figures import Figures
from secateurs._report.report import Report, figures_of, with_note, without_measurements
from secateurs._runtimes.onnxruntime.export import Export, ExportError, export
from secateurs._runtimes.onnxruntime.exporters import opset_of
from secateurs._runtimes.onnxruntime.save_options import SaveOptions, converted, with_save_options
from secateurs._runtimes.openvino.session import write_ir
from secateurs._store import folder, plan_file
from secateurs._store.libraries import (
    add_embedder_outputs,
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
_NO_CACHE = (
    "model.onnx is one forward pass, and takes no cache of earlier tokens. To generate with a "
    "cache, load the weights in PyTorch, or shrink for a target with new_tokens."
)
_NO_RUNTIME_FILES = (
    "The weights changed after the cut, so the runtime's files no longer match them and were left "
    "out. To write those, shrink the trained model again."
)
_OTHER_CALL = "model.onnx holds another call of the model than the one whose figures these are."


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
        call: Call,
        exported: Export | None,
        tokenizer: Any = None,
    ) -> None:
        plan_file.attach(model, plan)
        self.model, self.plan, self.report = model, plan, report
        self._call, self._exported, self.tokenizer = call, exported, tokenizer
        self._is_saved_elsewhere, self._pooling = False, pooling_of(model)
        self._runtime_files: Scratch | None = None  # which take the place of `exported`
        self._measured_weights = weights_checksum(model)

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
            call = replace(self._call, forward=forward)
        metadata = {} if metadata is None else metadata
        save_options = SaveOptions(input_names, output_names, opset, metadata, call)
        save_with(self, Path(path), lambda _: None, save_options)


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
    write = _write_runtime_files if result._runtime_files else _write_onnx
    report, problems = write(result, staging, save_options, is_changed)
    write_readme(staging)
    report = reduce(with_note, problems, report)
    for name in (folder.REPORT, folder.PAGE):
        try:
            report.save(staging / name)
        except Exception as error:  # a failed report must not lose the weights
            (staging / name).unlink(missing_ok=True)
            problems.append(f"The result was saved without {name} ({summarise(error)}).")
    return problems


def _fits_config(result: Result) -> bool:
    """Whether the model's config builds a model that has just these tensors, and no adapter."""
    model: Any = result.model
    if pretrained_part(model) is not model or any(
        cut.placeholders
        or cut.ranks
        or not all(getattr(x, "renumbered", False) for x in cut.adapters)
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


def _write_runtime_files(
    result: Result, staging: Path, save_options: SaveOptions, is_changed: bool
) -> tuple[Report, list[str]]:
    if any(vars(save_options).values()):
        raise SecateursError(
            "These files are finished for their runtime, so save them without options."
        )
    if is_changed:
        return without_measurements(result.report), [_NO_RUNTIME_FILES]
    assert result._runtime_files is not None
    for file in result._runtime_files.path.iterdir():
        shutil.copyfile(file, staging / file.name)
    return result.report, []


def _write_onnx(
    result: Result, staging: Path, save_options: SaveOptions, is_changed: bool
) -> tuple[Report, list[str]]:
    report, exported, problems = result.report, result._exported, []
    if is_changed:
        if _is_quantized(report):
            problems.append(_NO_LONGER_QUANTIZED)
        report, exported = without_measurements(report), None
    try:
        with explaining_full_disk():  # the export writes to TMPDIR, and not to this folder
            exported, report = _onnx_file(result, exported, report, save_options)
        size = _write_export(result, exported, staging)
    except ExportError as error:
        problems.append(f"{error} There is no model.onnx.")
    else:
        if (figures := figures_of(report)).candidate.size_mb is not None and result._exported:
            report = _with_size(figures, size / 1e6, problems)
    if getattr(result.model, "can_generate", bool)() and exported and not save_options.call:
        report = with_note(report, _NO_CACHE)
    return report, problems


def _write_export(result: Result, exported: Export, staging: Path) -> int:
    """Return the size of the files that the target's runtime loads."""
    if (target := figures_of(result.report).target) and target.runtime == "openvino":
        return write_ir(exported.file, staging)
    copies = [Path(shutil.copyfile(file, staging / file.name)) for file in exported.files]
    if result._pooling:
        add_embedder_outputs(staging / folder.ONNX, result._pooling)
    return sum(each.stat().st_size for each in copies)


def _is_quantized(report: Report) -> bool:
    compression = figures_of(report).compression
    return compression is not None and compression.quantization is not None


def _onnx_file(
    result: Result, measured: Export | None, report: Report, save_options: SaveOptions
) -> tuple[Export, Report]:
    """Return the measured ONNX file if it still fits the options, or else a new export."""
    opset, exported = save_options.opset, measured
    if call := save_options.call:
        if measured and _is_quantized(report):
            raise SecateursError(
                "The quantized file holds the call that shrink was given, and can take no other. "
                "Save it without inputs= and forward=."
            )
        model = to_working_device(own_copy(result.model))
        call = trees.mapped(lambda tensor: tensor.to(device_of(model)), call)
        checked_outputs(call, model)
        exported = export(model, call, opset=opset, keep_float16=True)
        report = reduce(with_note, (_OTHER_CALL, *exported.notes), report)
        return with_save_options(exported, save_options), report
    if measured and opset and opset != (own := opset_of(measured.file)):
        report = with_note(report, f"The figures are of the same model in opset {own}.")
        exported = converted(measured, result._call, opset) if _is_quantized(report) else None
    if exported is None:
        # The measured file has been checked on the data, so a new one gets the same axes.
        model, like = own_copy(result.model), result._exported
        exported = export(model, result._call, like, opset, keep_float16=True)
        new_notes = (note for note in exported.notes if note not in figures_of(report).notes)
        report = reduce(with_note, [*new_notes], report)
    return with_save_options(exported, save_options), report


def _with_size(figures: Figures, size_mb: float, problems: list[str]) -> Report:
    """Report the size of the saved file, which metadata or another opset may have changed."""
    limit = (figures.budget or {}).get("size_mb", size_mb)
    if (figures.candidate.size_mb or 0) <= limit < size_mb:
        figures = replace(figures, budget_met=False)
        problems.append(f"As saved, model.onnx takes {size_mb:g} MB, more than the budget.")
    return Report(replace(figures, candidate=replace(figures.candidate, size_mb=size_mb)))
