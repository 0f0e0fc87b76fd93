import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._runtimes.onnxruntime.export import export
from secateurs._runtimes.onnxruntime.quantize.attention import fuse_attention
from secateurs._runtimes.onnxruntime.quantize.editing import tidy
from secateurs._runtimes.onnxruntime.quantize.preparing import prepared
from secateurs._runtimes.onnxruntime.runtime import OnnxRuntime
from secateurs._runtimes.protocol import DYNAMIC_INT8, Quantization
from secateurs._runtimes.workload import Workload

sdpa = F.scaled_dot_product_attention


class Attending(nn.Module):
    def __init__(self, attend, width=12):
        super().__init__()
        self.attend, self.qkv, self.out = attend, nn.Linear(8, 3 * width), nn.Linear(width, 4)

    def forward(self, x):
        q, k, v = (each.unflatten(2, (2, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, 2))
        shown = x[:, None, None, :, 0].expand(-1, -1, x.shape[1], -1) > -0.5
        return self.out(self.attend(q, k, v, shown).transpose(1, 2).flatten(2))


def hidden_by_infinity(shown):
    return torch.where(shown, 0.0, -torch.inf)


def guarded(q, k, v, shown):
    probabilities = (q @ k.mT + hidden_by_infinity(shown)).softmax(3)
    return torch.where(probabilities.isnan(), 0, probabilities) @ v


FUSED = {
    "plain": lambda q, k, v, _: sdpa(q, k, v, scale=0.9),
    "padded": lambda q, k, v, shown: sdpa(q, k, v, shown),
    "mask for all queries": lambda q, k, v, shown: sdpa(q, k, v, shown[:, :, :1]),
    "fewer queries": lambda q, k, v, _: sdpa(q[:, :, :1], k, v),
    "written out": lambda q, k, v, _: (q @ k.mT / 3).softmax(-1) @ v,
    "written out, with a bias": lambda q, k, v, shown: (q * 0.4 @ k.mT + shown).softmax(3) @ v,
    "infinite mask": lambda q, k, v, shown: sdpa(q, k, v, hidden_by_infinity(shown)),
}
LEFT = {
    "infinite mask, and zeros for NaN": guarded,
    "softmax over the queries": lambda q, k, v, _: (q @ k.mT).softmax(2) @ v,
    "probabilities used twice": lambda q, k, v, _: (p := (q @ k.mT).softmax(3)) @ v + p[..., :1],
    "keys for all examples": lambda q, k, v, _: sdpa(q, k[:1], v[:1]),
}


def kernels(model, kind="MultiHeadAttention"):
    return sum(node.op_type == kind for node in model.graph.node)


@pytest.mark.parametrize("name", FUSED | LEFT)
def test_the_kernel_computes_the_same_or_is_not_used(name):
    exported = export(Attending((FUSED | LEFT)[name]), Call((torch.rand(1, 5, 8),), {}))
    model, shapes, _ = prepared(exported)
    fuse_attention(model, shapes)
    model = ir.to_proto(tidy(model))
    assert kernels(model) == (name in FUSED)

    x = torch.randn(3, 9, 8)
    x[0, :, 0] = -1  # an example that is all padding
    before, after = (
        onnxruntime.InferenceSession(each).run(None, {"x": x.numpy()})[0]
        for each in (exported.file, model.SerializeToString())
    )
    assert after == pytest.approx(before, abs=1e-5, nan_ok=True)


@pytest.mark.usefixtures("quick_timing")
@pytest.mark.parametrize(
    ("method", "from_file"), [("int8", False), ("int4", False), ("int8", True)]
)
def test_a_quantized_file_has_the_kernel(method, from_file, tmp_path):
    model, x = Attending(FUSED["padded"], 2048).eval(), torch.rand(40, 5, 8)
    given = tmp_path / "given.onnx" if from_file else model
    if from_file:
        torch.onnx.export(model, (x,), given, dynamic_shapes=[{0: "rows"}], verbose=False)
    sec.shrink(given, x, size_mb=0.2, methods=[method], progress=False).save(tmp_path / "small")
    file = tmp_path / "small/model.onnx"
    assert kernels(onnx.load(file)) == 1
    (got,) = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})
    assert got == pytest.approx(model(x).detach().numpy(), abs=0.05)


class Projected(nn.Module):
    """Two layers that share their weights, with a projection each for queries, keys and values."""

    def __init__(self, attend, value_width=12, reads_keys=False):
        super().__init__()
        self.attend, self.reads_keys, self.out = attend, reads_keys, nn.Linear(value_width, 8)
        self.q, self.k = nn.Linear(8, 12), nn.Linear(8, 12, bias=False)
        self.v = nn.Linear(8, value_width)

    def forward(self, x):
        shown = x[:, None, None, :, 0].expand(-1, -1, x.shape[1], -1) > -0.5
        for _ in range(2):
            parts = [each(x) for each in (self.q, self.k, self.v)]
            heads = (each.unflatten(2, (2, -1)).transpose(1, 2) for each in parts)
            x = x + self.out(self.attend(*heads, shown).transpose(1, 2).flatten(2))
            x = x + parts[1][..., :8] if self.reads_keys else x
        return x


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("plain", {}, 2),
        ("padded", {}, 2),
        ("mask for all queries", {}, 2),
        ("written out, with a bias", {}, 0),
        ("padded", {"value_width": 6}, 0),
        ("padded", {"reads_keys": True}, 0),
    ],
)
def test_int8_projections_join_the_kernel_only_if_it_computes_the_same(
    name, options, count, monkeypatch
):
    runtime, call = OnnxRuntime(sec.Target()), Call((torch.rand(1, 5, 8),), {})
    original = runtime.build(Projected(FUSED[name], **options).eval(), Workload([call]))
    x = torch.randn(3, 9, 8)
    x[0, :, 0] = -1

    def file_and_output():
        artifact = runtime.quantizer(original, [call], {})(
            Quantization(DYNAMIC_INT8, weight_bits=7)
        )
        return onnx.load(artifact.exported.file), artifact.session().outputs(Call((x,), {}))[0]

    fused, after = file_and_output()
    assert (kernels(fused, "QAttention"), kernels(fused)) == (count, 2 - count)
    assert sum(each.dims == [8, 36] for each in fused.graph.initializer) == bool(count)
    monkeypatch.setattr(
        "secateurs._runtimes.onnxruntime.quantize.quantizer.fuse_projections", lambda *_: None
    )
    # A last bit can move a number across a step of the next layer's input.
    assert after == pytest.approx(file_and_output()[1], abs=0.01)
