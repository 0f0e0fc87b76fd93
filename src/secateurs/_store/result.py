"""The result that `prune` and `shrink` return, and how it is saved."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from secateurs._data.calls import Call, Forward, as_call
from secateurs._data.devices import device_of, on_device
from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy, save_weights, weights_checksum
from secateurs._data.scratch import explaining_full_disk
from secateurs._errors import SecateursError, option_name, summarise
from secateurs._graph.surgery.plan import Plan, fits_result
from secateurs._report.figures import Figures
from secateurs._report.report import Report, figures_of, with_note, without_measurements
from secateurs._runtimes.protocol import Artifact
from secateurs._runtimes.registry import open_runtime
from secateurs._runtimes.saving import SaveOptions, Usage
from secateurs._runtimes.stored import ModelInFile
from secateurs._runtimes.target import Target
from secateurs._runtimes.workload import Workload
from secateurs._store import folder, plan_file
from secateurs._store.libraries import pipeline_tokenizer, write_library_files
from secateurs._store.raw_inputs import sections
from secateurs._store.readme import try_out, write_readme
from secateurs._store.replace import replacing

_NO_LONGER_QUANTIZED = (
    "The weights changed after the cut, so {} holds them as floats and is no longer "
    "quantized. To quantize them, shrink the trained model again."
)
_IN_TORCH = Usage(
    "For PyTorch, in float, with the model that was shrunk as `original`:",
    "import secateurs\n\nmodel = secateurs.load(folder, original)",
)


class Result:
    """A smaller model, with what was cut and what that cost.

    Attributes:
        model: An instance of the original's class, in eval mode, with smaller tensors. For
            PyTorch it may compute in 16 bits, and for a GGUF file it is None.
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
        plan_file.attach(model := artifact.handed_over(model), plan)
        self.model: Any = None if isinstance(model, ModelInFile) else model
        self.plan, self.report, self.tokenizer = plan, report, tokenizer
        workload = on_device(artifact.workload, device_of(model))
        self._artifact = replace(artifact, model=model, workload=workload)
        self._measured_weights, self._is_saved_elsewhere = weights_checksum(model), False

    @property
    def _module(self) -> nn.Module:
        return self._artifact.model if self.model is None else self.model

    def __repr__(self) -> str:
        return f"Result({type(self._module).__name__}, {self.plan!r})\n{self.report!r}"

    def save(
        self,
        path: str | PathLike[str],
        *,
        deploy_only: bool = False,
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
        loses the figures that no longer hold. If the runtime's file cannot be made, that is an
        error, and the folder stays as it was. A result for `runtime="torch"` gets a
        `model.onnx` only if an option from `inputs` on is given. For a target that generates, the
        runtime's own files take the place of `model.onnx`, which those options are for. Of several
        processes that shared the work, only the first writes.

        Args:
            path: The folder.
            deploy_only: Leave out the float weights, which only `load` needs.
            inputs: The arguments of another call for `model.onnx` to hold, such as one step of a
                recurrent model with its state.
            forward: How to make that call. By default the model is called with `inputs`.
            input_names: Names for the inputs of `model.onnx`, in their order.
            output_names: Names for its outputs, in their order.
            opset: The version of ONNX's operators, if not the exporter's own.
            metadata: Entries for the file's metadata. Each value is written as its `str`.
        """
        call = None if inputs is None else as_call(inputs, self._module, forward)
        if call is None and forward is not None:
            call = replace(self._artifact.call, forward=forward)
        metadata = {} if metadata is None else metadata
        save_options = SaveOptions(input_names, output_names, opset, metadata, call)
        save_with(self, Path(path), lambda _: None, save_options, deploy_only=deploy_only)


def unmeasured_result(model: nn.Module, plan: Plan, report: Report, example: Call) -> Result:
    """Return a result that has no runtime's file yet."""
    artifact = open_runtime(Target(runtime="torch")).build(model, Workload([example]))
    return Result(model, plan, report, replace(artifact, is_for_target=False))


def save_with(
    result: Result,
    path: Path,
    add_files: Callable[[Path], None],
    save_options: SaveOptions | None = None,
    overwrite: bool = True,
    deploy_only: bool = False,
) -> None:
    """Save the result together with the files that `add_files` writes into a given folder."""
    if result._is_saved_elsewhere:
        return
    if not fits_result(result.plan, result._module):
        raise SecateursError(
            "The model's layers have changed since the cut, so its plan could not rebuild it. "
            "Change the original's layers first, and then cut it."
        )
    if deploy_only := deploy_only or result._artifact.replaces_weights:
        require_deployed_file(result._artifact.target)
    problems: list[str] = []
    with isolated():
        try:
            with replacing(path, overwrite, problems.append) as staging:
                add_files(staging)
                problems += _write(result, staging, save_options or SaveOptions(), deploy_only)
        except OSError as error:
            raise SecateursError(f"The result could not be saved to '{path}': {error}") from error
    # Only after the save, because a filter may turn a warning into an error.
    for problem in problems:
        warnings.warn(problem, stacklevel=3)


def require_deployed_file(target: Target) -> None:
    if target.runtime == "torch":
        raise SecateursError(
            f"This result is for PyTorch, so its float weights are what is deployed. Leave out "
            f"{option_name('deploy_only')}, or shrink the model for another runtime."
        )


def _write(result: Result, staging: Path, options: SaveOptions, deploy_only: bool) -> list[str]:
    """Write the result's files, and return the warnings for the user."""
    model, artifact = result._module, replace(result._artifact, model=result._module)
    tokenizer = result.tokenizer or pipeline_tokenizer(model)
    write_library_files(model, result.plan, tokenizer, staging, not deploy_only)
    (staging / folder.PLAN).write_text(plan_file.to_json(result.plan), encoding="utf-8")
    checksum = (
        weights_checksum(model) if deploy_only else save_weights(model, staging / folder.WEIGHTS)
    )
    report, problems = result.report, []
    with explaining_full_disk():  # an export writes to TMPDIR, and not to this folder
        if checksum != result._measured_weights:
            report, artifact = without_measurements(report), artifact.with_model(own_copy(model))
            if result._artifact.quantization and not artifact.quantization:
                problems.append(_NO_LONGER_QUANTIZED.format(artifact.file_name))
        saved = artifact.save(staging, options)
    figures = figures_of(report)
    if saved.size and figures.candidate.size_mb:
        report = _with_size(figures, saved.size / 1e6, problems)
    usage, failures = try_out(staging, [*sections(staging, saved), *saved.usage])
    problems += [*saved.warnings, *failures]
    notes = [each for each in saved.notes if each not in figures.notes]
    report = reduce(with_note, [*notes, *problems], report)
    write_readme(staging, model, report, usage + [saved.loading or _IN_TORCH] * (not deploy_only))
    for name in (folder.REPORT, folder.PAGE):
        try:
            report.save(staging / name)
        except Exception as error:  # a failed report must not lose the weights
            (staging / name).unlink(missing_ok=True)
            problems.append(f"The result was saved without {name} ({summarise(error)}).")
    return problems


def _with_size(figures: Figures, size_mb: float, problems: list[str]) -> Report:
    """Report the size of the saved file, which metadata or another opset may have changed."""
    limit = (figures.budget or {}).get("size_mb", size_mb)
    if (figures.candidate.size_mb or 0) <= limit < size_mb:
        figures = replace(figures, budget_met=False)
        problems.append(f"As saved, the file takes {size_mb:g} MB, more than the budget.")
    return Report(replace(figures, candidate=replace(figures.candidate, size_mb=size_mb)))
