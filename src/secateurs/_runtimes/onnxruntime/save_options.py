"""Applying the options of `Result.save` to an ONNX file: names, opset and metadata."""

from dataclasses import replace
from functools import partial

import onnx
import onnx_ir
from onnx_ir.passes.common import NameFixPass

from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, summarise
from secateurs._graph.onnx.old_scans import without_old_scans
from secateurs._graph.onnx.protos import edited
from secateurs._runtimes.onnxruntime.export import Export
from secateurs._runtimes.onnxruntime.exporters import opset_of
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.saving import SaveOptions, copy_files
from secateurs._runtimes.target import Target


def with_save_options(exported: Export, wanted: SaveOptions) -> Export:
    """Return a copy of the file with the wanted names and metadata."""
    if not (wanted.input_names or wanted.output_names or wanted.metadata):
        return exported
    copy = _copied(exported)
    model = onnx.load(copy.file, load_external_data=False)
    onnx.save(edited(model, partial(_apply, wanted)), copy.file)
    return copy


def _apply(wanted: SaveOptions, model: onnx_ir.Model) -> None:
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


def converted(exported: Export, call: Call, opset: int) -> Export:
    """Convert a quantized file, which cannot be exported again, to another opset."""
    copy = _copied(exported)
    try:
        model = without_old_scans(onnx.load(copy.file))
        onnx.save(onnx.version_converter.convert_version(model, opset), copy.file)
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
    copy_files(exported.files, copy.folder.path)
    return copy
