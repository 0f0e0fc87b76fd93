"""Graphs that are hard to quantize: tied tables, experts, and both kinds of int8 on one tensor."""

import math
from collections import Counter

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from nets import Net, mlp
from torch import nn

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._runtimes.onnxruntime.export import export
from secateurs._runtimes.onnxruntime.quantize import int8
from secateurs._runtimes.onnxruntime.quantize.dynamic import dynamically
from secateurs._runtimes.onnxruntime.quantize.editing import tidy, values_of
from secateurs._runtimes.onnxruntime.quantize.preparing import prepared
from secateurs._runtimes.onnxruntime.quantize.quantizer import OnnxQuantizer
from secateurs._runtimes.onnxruntime.quantize.ranges import clipped, observe_extremes
from secateurs._runtimes.onnxruntime.runtime import OnnxRuntime
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.protocol import STATIC_INT8, ExportError, Quantization
from secateurs._runtimes.workload import Workload

pytestmark = pytest.mark.usefixtures("quick_timing")


def quantized(folder, model, data, size_mb, method="int8", **options):
    """Return the saved file's graph, the result, and a function that gives its relative error."""
    result = sec.shrink(model, data, size_mb=size_mb, methods=[method], progress=False, **options)
    result.save(folder)
    session = Session(folder / "model.onnx", sec.Target())

    def error(x):
        (got,), wanted = session.outputs(Call((x,), {})), model(x).detach().float()
        return ((got - wanted).norm() / wanted.norm()).item()

    return onnx.load(folder / "model.onnx").graph, result, error


@pytest.mark.parametrize(
    ("method", "protect", "size_mb"),
    [
        ("int8", (), 0.09),
        pytest.param("int8", ["head"], 0.2, marks=pytest.mark.slow),
        pytest.param("int4", ["head"], 0.2, marks=pytest.mark.slow),
    ],
)
def test_a_tied_table_is_stored_once(method, protect, size_mb, tmp_path):
    parts = {"table": nn.Embedding(500, 64), "head": nn.Linear(64, 500, bias=False)}
    model = Net(lambda net, ids: net.head(net.mix(net.table(ids))), **parts, mix=mlp(64, 200, 64))
    model.head.weight, ids = model.table.weight, torch.randint(500, (40, 6))
    graph, _, error = quantized(tmp_path, model, ids, size_mb, method, protect=protect)
    assert sum(math.prod(each.dims) >= 500 * 64 for each in graph.initializer) == 1
    assert error(ids) < 0.05


def test_a_tensor_can_feed_static_and_dynamic_int8():
    def forward(net, x):
        x = net.first(x).mT
        return net.last((x + net.mix(x)).mT)

    parts = {"first": nn.Conv1d(64, 64, 3), "last": nn.Conv1d(64, 64, 3), "mix": mlp(64, 128, 64)}
    call = Call((torch.randn(8, 64, 9),), {})
    exported = export(Net(forward, **parts), call)
    (wanted,), file = Session(exported.file, sec.Target()).outputs(call), prepared(exported)[0]
    tensors = {*values_of(file.graph)} - {*file.graph.initializers}
    ranges = clipped(observe_extremes(file, tensors, [call]), 0)

    def named(operator):
        return {node.name for node in file.graph if node.op_type == operator}

    dynamically(file.graph, named("MatMul"), 7)
    file = int8.statically(file, int8.static_nodes(tidy(file).graph, named("Conv")), ranges, 7)
    assert named("QuantizeLinear") and named("DynamicQuantizeLinear")
    ir.save(file, exported.file)
    (got,) = Session(exported.file, sec.Target()).outputs(call)
    assert (got - wanted).norm() < 0.05 * wanted.norm()


def test_a_bfloat16_model_is_quantized_and_keeps_its_type(tmp_path):
    model, x = mlp(32, 256, 64).bfloat16(), torch.randn(60, 32).bfloat16()
    _, result, error = quantized(tmp_path, model, x, 0.04)
    assert {each.dtype for each in result.model.parameters()} == {torch.bfloat16}
    assert error(x) < 0.05


@pytest.mark.parametrize("method", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_stacked_experts_are_quantized(method, tmp_path):
    def forward(net, x):
        expert, order = net.router(x).argmax(1).sort()
        ends = (expert[:, None] <= torch.arange(4)).sum(0, dtype=torch.int32)
        return torch._grouped_mm(x[order], net.experts.mT, ends)[order.argsort()]

    experts = nn.Parameter(torch.randn(4, 256, 64))
    model, x = Net(forward, router=nn.Linear(64, 4), experts=experts), torch.randn(60, 64)
    size_mb = {"int8": 0.1, "int4": 0.048}[method]
    graph, _, error = quantized(tmp_path, model, x, size_mb, method, protect=["router"])
    kernel = {"int8": "MatMulInteger", "int4": "MatMulNBits"}[method]
    assert sum(node.op_type == kernel for node in graph.node) == 4
    assert max(error(x), error(x[:1])) < {"int8": 0.03, "int4": 0.15}[method]


def by_mask(expert, x, routed, out):
    if routed.any():
        out[routed] += expert(x[routed])


def by_index(expert, x, routed, out):
    (rows,) = torch.where(routed)
    if rows.numel() > 0 and len(rows):
        out.index_add_(0, rows, expert(x[rows]))


@pytest.mark.parametrize("add", [by_mask, pytest.param(by_index, marks=pytest.mark.slow)])
def test_a_loop_that_skips_idle_experts_exports_them_all(add):
    def forward(net, x):
        chosen, out = x[:, :3].argmax(1), torch.zeros_like(x)
        for number, expert in enumerate(net.experts):
            add(expert, x, chosen == number, out)
        return out

    model = Net(forward, experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(3)))
    exported = export(model, Call((torch.randn(1, 4),), {}))
    session = Session(exported.file, sec.Target())
    for x in (torch.randn(30, 4), torch.eye(4)[[2, 2]]):
        torch.testing.assert_close(session.outputs(Call((x,), {}))[0], model(x).detach())


@pytest.mark.slow
def test_a_branch_that_changes_the_outputs_is_not_left_out():
    def forward(net, x):
        large = x[:, 0] > 1
        return x + x[large].sum() + 1 if large.any() else x

    with pytest.raises(ExportError):
        export(Net(forward), Call((torch.tensor([[0.5, 0.1], [2.5, 0.3]]),), {}))


def test_a_depthwise_network_with_hard_swish_and_uneven_channels_runs_all_in_int8(
    tmp_path, monkeypatch
):
    def forward(net, x):
        x = F.hardswish(net.depthwise(F.hardswish(net.expand(x))))
        return net.project(x * F.hardsigmoid(net.squeeze(x.mean((2, 3), keepdim=True))))

    parts = {"expand": nn.Conv2d(8, 96, 1), "depthwise": nn.Conv2d(96, 96, 3, groups=96)}
    model = Net(forward, **parts, squeeze=nn.Conv2d(96, 96, 1), project=nn.Conv2d(96, 64, 1))
    for tensor in model.expand.parameters():
        tensor.data[:4] *= 60
    model.depthwise.weight.data[:4] /= 60
    x = torch.randn(64, 8, 8, 8)
    original = OnnxRuntime(sec.Target()).build(model, Workload([Call((x[:1],), {})]))

    def error_and_file():
        quantizer = OnnxQuantizer(original, [Call((x[:48],), {})], {})
        artifact = quantizer(Quantization(STATIC_INT8, weight_bits=7))
        (got,), wanted = artifact.session().outputs(Call((x[48:],), {})), model(x[48:]).detach()
        return ((got - wanted).norm() / wanted.norm()).item(), artifact.exported.file.read_bytes()

    equalized, file = error_and_file()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 4
    onnxruntime.InferenceSession(file, options)
    kernels = Counter(node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node)
    # Two of the convolutions scale the channels for a hard-swish's gate.
    assert (kernels["QLinearConv"], kernels["QuantizeLinear"], kernels["HardSigmoid"]) == (6, 1, 0)
    monkeypatch.setattr(
        "secateurs._runtimes.onnxruntime.quantize.quantizer.find_groups", lambda *_: []
    )
    assert equalized < min(0.06, error_and_file()[0] / 3)
