"""The ONNX package's own tests of its operators, run through the module that stands for a file."""

import random
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.backend.test.loader import load_model_tests

from secateurs._data.calls import as_call
from secateurs._graph.onnx.graph import as_module

QUANTIZED = ("Quantize", "Dequantize", "QLinear", "Integer")


def is_plain(values):
    arrays = all(isinstance(x, np.ndarray | np.generic) for x in values)
    return arrays and all(x.dtype.isbuiltin == 1 and x.dtype.kind in "biuf" for x in values)


def agree(found, expected, case):
    return len(found) == len(expected) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and np.allclose(a, b, case.rtol, max(case.atol, 1e-3 if b.dtype == "f2" else 1e-6), True)
        for a, b in zip(found, expected, strict=True)
    )


def passes_in_onnx_runtime(case, file):
    (inputs, expected), options = case.data_sets[0], onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(file, options)
        feed = {x.name: np.asarray(y) for x, y in zip(session.get_inputs(), inputs, strict=True)}
        return agree(session.run(None, feed), expected, case)
    except Exception:
        return False


def difference(case, file):
    inputs, expected = case.data_sets[0]
    try:
        module = as_module(file)
        found = as_call([*map(np.asarray, inputs)], module, None).outputs(module)
    except Exception as error:
        return repr(error)[:200]
    return "" if agree([*map(torch.Tensor.numpy, found)], expected, case) else "other outputs"


@pytest.mark.parametrize("share", [0.2, pytest.param(1, marks=pytest.mark.slow)])
def test_every_operator_on_numbers_passes_where_onnx_runtime_does(share, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    differences = {}
    for case in random.Random(0).sample(cases, int(share * len(cases))):
        inputs, expected = case.data_sets[0]
        kinds = " ".join(each.op_type for each in case.model.graph.node)
        if inputs and is_plain([*inputs, *expected]) and not any(x in kinds for x in QUANTIZED):
            onnx.save(case.model, file := tmp_path / "model.onnx")
            if passes_in_onnx_runtime(case, file):
                differences[case.name] = difference(case, file)
    assert len(differences) > 500 * share
    assert not {name: each for name, each in differences.items() if each}
