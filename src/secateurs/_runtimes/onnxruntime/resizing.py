"""Putting a resize in front of a finished file, which spares an export and a calibration."""

from pathlib import Path

import onnx
import onnx_ir as ir

from secateurs._graph.onnx.interface import outline_of
from secateurs._graph.onnx.protos import to_ir
from secateurs._graph.surgery.resize import Resize
from secateurs._runtimes.onnxruntime.quantize.editing import GraphWriter, tidy
from secateurs._runtimes.onnxruntime.quantize.files import save_model


def write_resized(source: Path, resize: Resize, file: Path) -> bool:
    """Resize one of the file's inputs, or return False if the file takes only one size of it."""
    outline = outline_of(loaded := onnx.load(source))
    image = (model := to_ir(loaded)).graph.inputs[resize.argument]
    is_free = [not isinstance(each, int) for each in (image.shape or ())][2:]
    if image.dtype != ir.DataType.FLOAT or is_free != [True] * len(resize.before):
        return False
    write, readers = GraphWriter(model.graph, "resized"), image.uses()
    steps = [*resize.steps]
    units = [old * step for old, step in zip(resize.before, steps, strict=True)]
    scaled = write("Mul", write("Slice", shape := write("Shape", image), [2], [9]), [*resize.after])
    size = write("Mul", write("Div", write("Add", scaled, [n - 1 for n in units]), units), steps)
    size = write("Concat", write("Slice", shape, [0], [2]), size, axis=0)
    smaller = write("Resize", image, None, None, size, mode="linear")
    for node, place in readers:
        node.replace_input_with(place, smaller)
    save_model(tidy(model), file, outline)
    return True
