"""Timing any models side by side."""

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, overload

from torch import nn

from secateurs._api.audit_generators import measure_generators
from secateurs._data import trees
from secateurs._data.calls import Call, Forward, as_call, checked_outputs
from secateurs._data.devices import torch_threads
from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy, throwaway
from secateurs._errors import SecateursError, summarise
from secateurs._runtimes.protocol import FileModule
from secateurs._runtimes.registry import default_target, generating_target, open_file, open_runtime
from secateurs._runtimes.target import Target, as_own_target
from secateurs._runtimes.timing import Timing, time_side_by_side
from secateurs._runtimes.turns import Opener
from secateurs._runtimes.workload import Workload

Timed = nn.Module | str | PathLike[str]
Key = TypeVar("Key")


@overload
def measure(
    models: Mapping[Key, Timed],
    inputs: Any,
    *,
    target: Target | None = ...,
    forward: Forward | None = ...,
) -> dict[Key, Timing]: ...
@overload
def measure(
    models: Sequence[Timed],
    inputs: Any,
    *,
    target: Target | None = ...,
    forward: Forward | None = ...,
) -> list[Timing]: ...
def measure(
    models: Any, inputs: Any, *, target: Target | None = None, forward: Forward | None = None
) -> Any:
    """Time models in turns, so that a busy machine slows all of them alike.

    Args:
        models: A list or a mapping of modules and paths of runtimes' files. Each speed-up is
            against the first. A module is exported first if the target is not PyTorch.
        inputs: One call's arguments. They are timed as they are, unless the target has `inputs`
            of its own, or a `batch_size` above 1 to which they are then cut or repeated. If the
            target has a `function`, that is timed, and they may be None. Models that generate
            are timed on one new token, and need only an encoder's inputs, as a mapping.
        target: Where time is measured. By default the files' own runtime, on the CPU.
        forward: A function of a module and the inputs, which returns the outputs that matter.

    Returns:
        A `Timing` for each model: a list, or a dict with the keys of `models`.
    """
    if not isinstance(models, Mapping | list | tuple) or not models:
        raise SecateursError(
            "models must be a list or a mapping of modules or ONNX files, with at least one."
        )
    is_named, target = target is not None, as_own_target(target)
    inputs = inputs if target.inputs is None else target.inputs
    with isolated():
        listed = [*(models.values() if isinstance(models, Mapping) else models)]
        # A cached decoder that is given its whole cache as inputs is timed like any other file.
        has_cache = not target.new_tokens and len(trees.tensors(inputs)) > 2
        if not has_cache and (generating := generating_target(listed, target)):
            timings = measure_generators(listed, inputs, generating)
        else:
            target = target if is_named else default_target(listed)
            openers = [_opener(model, inputs, target, forward) for model in listed]
            with torch_threads(target.threads):
                timings = time_side_by_side(openers)
    return dict(zip(models, timings, strict=True)) if isinstance(models, Mapping) else timings


def _opener(model: Timed, inputs: Any, target: Target, forward: Forward | None) -> Opener:
    module = (
        open_file(Path(model), target) if isinstance(model, str | PathLike) else own_copy(model)
    )
    call = as_call(inputs, module, forward)
    if target.inputs is None and target.batch_size > 1:
        call = call.resized(target.batch_size)
    if isinstance(module, FileModule):
        return _file_opener(module, call)
    if target.function is None:
        checked_outputs(call, throwaway(module))
    return partial(open_runtime(target).build(module, workload := Workload([call])).runs, workload)


def _file_opener(module: FileModule, call: Call) -> Opener:
    try:
        (opener := module.opener(call, may_resize=False))()[0]()
    except Exception as error:  # the runtime's errors have no common base
        raise SecateursError(
            f"'{module.file}' does not run on the inputs {call.describe()} ({summarise(error)})."
        ) from error
    return opener
