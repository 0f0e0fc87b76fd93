"""A user's own ONNX file, which stands in for the export of its module until that is cut."""

import torch
from torch import nn

from secateurs._data.calls import Call
from secateurs._data.scratch import Scratch
from secateurs._graph.onnx.graph import OnnxGraph
from secateurs._runtimes.onnxruntime.export import Export
from secateurs._runtimes.onnxruntime.exporters import write_captured
from secateurs._runtimes.onnxruntime.quantize.files import copy_model
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.target import Target


class GivenFile(Export):
    """A file that no exporter wrote, so a cut cannot be exported `like` it."""


def given_file(model: nn.Module, call: Call) -> GivenFile | None:
    """Copy the file that the module runs, if the module is uncut and the file takes the call."""
    if not (isinstance(model, OnnxGraph) and model.is_original) or call.forward:
        return None
    is_float16 = any(each.dtype == torch.float16 for each in model.parameters())
    given = GivenFile(Scratch(), (), write_captured, is_float16=is_float16)
    copy_model(model.file, given.file)
    return given if Session(given.file, Target()).takes(call) else None
