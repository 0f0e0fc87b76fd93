"""The folder with which another machine measures itself."""

from pathlib import Path
from typing import Any

from torch import nn

from secateurs._api.analysed import checked_copy
from secateurs._data.calls import as_call, checked_outputs
from secateurs._data.isolation import isolated
from secateurs._data.models import throwaway
from secateurs._methods.quantize import Int4, Int8
from secateurs._methods.registry import AUTO
from secateurs._progress import Progress
from secateurs._runtimes.registry import open_runtime
from secateurs._runtimes.target import Target


def write_probe(
    model: nn.Module, inputs: list[Any], methods: frozenset[str], folder: Path, progress: Progress
) -> None:
    """`inputs` holds the arguments of some calls. The first is the one to time."""
    wanted = [p for each in (Int8, Int4) if {each.name, AUTO} & methods for p in each.precisions]
    with isolated():
        model = checked_copy(model)
        calls = [as_call(each, model, None) for each in inputs]
        checked_outputs(calls[0], throwaway(model))
        open_runtime(Target()).write_probe(model, calls, wanted, folder, progress)
