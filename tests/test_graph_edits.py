"""Cuts with the topology of an earlier export, whose files are edits of its graph."""

import numpy as np
import onnxruntime
import pytest
import torch
from nets import conv, enlivened
from torch import nn

import secateurs as sec

pytestmark = [pytest.mark.usefixtures("quick_timing"), pytest.mark.filterwarnings("ignore")]


def separable_cnn():
    layers = conv(3, 48), nn.ReLU(), conv(48, 48, groups=48), nn.ReLU(), conv(48, 40, 1), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(40, 5)
    return enlivened(nn.Sequential(*layers, *head)), lambda n, size: torch.randn(n, 3, size, size)


class Attention(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(20, 24 * heads), nn.Linear(8 * heads, 20)

    def forward(self, input):
        examples, tokens, _ = input.shape
        split = self.qkv(input).reshape(examples, tokens, 3, self.heads, 8).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*split.unbind(0))
        return self.out(mixed.transpose(1, 2).reshape(examples, tokens, self.heads * 8))


def attention(heads):
    return Attention(heads).eval(), lambda n, size: torch.randn(n, size, 20)


@pytest.mark.parametrize(
    ("make", "wanted"),
    [
        (separable_cnn, 1),
        (lambda: attention(7), 1),
        # The 3 in its reshape could stand for the heads, or for queries, keys and values.
        (lambda: attention(3), 2),
    ],
)
def test_narrower_layers_need_no_new_export(make, wanted, tmp_path, monkeypatch):
    exports, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda **x: exports.append(1) or export(**x))
    model, examples = make()
    result = sec.shrink(model, examples(60, 12), params=0.7, methods="prune", progress=False)
    result.save(tmp_path)
    assert len(exports) == wanted
    assert result.plan.kept
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for given in (examples(1, 12), examples(7, 21)):
        (got,) = session.run(None, {"input": given.numpy()})
        np.testing.assert_allclose(got, result.model(given).detach(), atol=1e-4)
