"""Applying the options of `Result.save` to an ONNX file: names, opset and metadata."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir
from onnx_ir.passes.common import NameFixPass

from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, require_integer, summarise
from secateurs._runtimes.onnxruntime.export import Export
from secateurs._runtimes.onnxruntime.exporters import opset_of
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.target import Target


@dataclass(frozen=True)
class SaveOptions:
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    opset: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    call: Call | None = None  # to export in place of the measured one

    def __post_init__(self) -> None:
        for option in ("input_names", "output_names"):
            names = getattr(self, option)
            is_list = isinstance(names, list | tuple)
            if not (names is None or (is_list and all(n and isinstance(n, str) for n in names))):
                raise SecateursError(f"{option} must be a list of names, but got {names!r}.")
        if self.opset is not None:
            require_integer("opset", self.opset, 1)
        if not isinstance(self.metadata, Mapping):
            raise SecateursError(f"metadata must be a mapping, but got {self.metadata!r}.")


def with_save_options(exported: Export, wanted: SaveOptions) -> Export:
    """Return a copy of the file with the wanted names and metadata."""
    if not (wanted.input_names or wanted.output_names or wanted.metadata):
        return exported
    copy = _copied(exported)
    model = onnx_ir.load(copy.file)
    ends = {"input_names": model.graph.inputs, "output_names": model.graph.outputs}
    for option, values in ends.items():
        if (names := getattr(wanted, option)) is None:
            continue
        if len(names) != len(values):
            present = [each.name for each in values]
            raise SecateursError(f"{option} needs a name for each of {present}, but got {names}.")
        for value, name in zip(values, names, strict=True):
            value.name = name
    names = [value.name for values in ends.values() for value in dict.fromkeys(values)]
    if len(set(names)) < len(names):
        raise SecateursError(f"Inputs and outputs need different names, but would have {names}.")
    NameFixPass()(model)  # an inner value may have had one of the names
    model.metadata_props.update({str(key): str(entry) for key, entry in wanted.metadata.items()})
    onnx_ir.save(model, copy.file)
    return copy


def converted(exported: Export, call: Call, opset: int) -> Export:
    """Convert a quantized file, which cannot be exported again, to another opset."""
    copy = _copied(exported)
    try:
        onnx.save(onnx.version_converter.convert_version(onnx.load(copy.file), opset), copy.file)
        before, after = (Session(each.file, Target()).outputs(call) for each in (exported, copy))
        if not all(map(close, before, after)):
            raise ValueError("its outputs change")
    except Exception as error:
        raise SecateursError(
            f"The quantized file cannot be converted from opset {opset_of(exported.file)} to "
            f"{opset} ({summarise(error)}). Save it without opset=."
        ) from error
    return copy


def _copied(exported: Export) -> Export:
    copy = replace(exported, folder=Scratch())
    for file in exported.files:
        shutil.copyfile(file, copy.folder.path / file.name)
    return copy
