"""Quantized files that compute, after the last attention, only the tokens that are read."""

import onnx
import onnxruntime
import pytest
import torch
from machines import Machine
from test_unpadding import error, mean_of_the_real, saved, texts, with_head

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")


def tokens_in_last_product(file, batch):
    """Return the shape of the first axes that the file's last int8 product gets."""
    model = onnx.load(file)
    codes = [x for x in model.graph.node if x.op_type == "MatMulInteger"][-1].input[0]
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(codes))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run([codes], {k: x.numpy() for k, x in batch.items()})[0].shape[:2]


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(
    ("head", "computed"),
    [
        (lambda tokens, _: tokens[:, 0], 1),
        (lambda tokens, _: tokens[:, 1], 2),
        (lambda tokens, _: tokens[:, :2].flatten(1), 2),
        (lambda tokens, _: tokens[:, 0] + tokens[:, 2], None),
        (lambda tokens, _: tokens[:, 1:].mean(1), None),
        (lambda tokens, _: tokens[:, -1], None),
        (lambda tokens, mask: tokens[:, 0] + mean_of_the_real(tokens, mask), None),
    ],
)
def test_only_leading_tokens_that_nothing_else_reads_are_sliced(
    head, computed, is_padded, tmp_path
):
    model, batch = with_head(head), texts(8, is_padded=is_padded)
    run, _, _ = saved(model, tmp_path, texts(is_padded=is_padded))
    with torch.no_grad():
        assert error(run(batch), model(**batch)) < 0.05
    examples, tokens = tokens_in_last_product(tmp_path / "model.onnx", batch)
    assert (examples, tokens) == (8, computed) if computed else tokens >= 12


def test_without_a_budget_the_model_is_exported_once(monkeypatch):
    Machine(monkeypatch)
    exports, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda **x: exports.append(1) or export(**x))
    result = sec.shrink(with_head(lambda tokens, _: tokens[:, 0]), texts(), progress=False)
    assert result.report.to_dict()["compression"]["methods"] == ["int8"]
    assert len(exports) == 1
