"""Writing ONNX files. Beyond protobuf's limit of 2 GB, the weights need a second file."""

from pathlib import Path

import onnx
import onnx_ir as ir

from secateurs._graph.onnx.interface import restore_outline

_LARGEST_SINGLE_FILE = 1536 * 2**20  # as in torch's exporter


def save_model(model: ir.Model, file: Path, outline: onnx.ModelProto) -> None:
    """Write a file for the user, with the description and the outputs of `outline`."""
    weights = sum(each.const_value.nbytes for each in model.graph.initializers.values())
    if weights > _LARGEST_SINGLE_FILE:
        save_apart(model, file)
        written = onnx.load(file, load_external_data=False)
    else:
        written = ir.to_proto(model)
    del written.graph.value_info[:]
    restore_outline(written, outline)
    onnx.save(written, file)


def save_apart(model: ir.Model, file: Path) -> None:
    """Stream the weights to a second file. That copies none of them, and the runtime maps it."""
    ir.save(model, file, external_data=f"{file.name}.data", size_threshold_bytes=1024)


def copy_model(source: Path, file: Path) -> None:
    """Copy a file together with any weights from beside it."""
    model = onnx.load(source, "protobuf")
    is_large = sum(len(each.raw_data) for each in model.graph.initializer) > _LARGEST_SINGLE_FILE
    onnx.save(model, file, save_as_external_data=is_large, location=f"{file.name}.data")
