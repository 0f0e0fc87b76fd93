"""Static int8 for CNNs: padded channels, and the layers that stay in float."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from nets import Net
from torch import nn

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._methods.quantize import _harmful_start
from secateurs._runtimes.onnxruntime.quantize import int8
from secateurs._runtimes.onnxruntime.quantize.quantizer import OnnxQuantizer
from secateurs._runtimes.onnxruntime.runtime import OnnxRuntime
from secateurs._runtimes.protocol import STATIC_INT8, LayerLoss, Quantization
from secateurs._runtimes.workload import Workload


def int8_file(model, x, float_layers=()):
    """Return the quantized graph, and its output."""
    original = OnnxRuntime(sec.Target()).build(model, Workload([Call((x[:2],), {})]))
    quantizer = OnnxQuantizer(original, [call := Call((x,), {})], {})
    artifact = quantizer(Quantization(STATIC_INT8, frozenset(float_layers), weight_bits=7))
    return onnx.load(artifact.exported.file).graph, artifact.session().outputs(call)[0]


def weight_shapes(graph):
    stored = {each.name: tuple(each.dims[:2]) for each in graph.initializer}
    unpacked = {node.output[0]: stored.get(node.input[0]) for node in graph.node}
    return {unpacked[node.input[1]] for node in graph.node if node.op_type == "Conv"}


def gated(net, x):
    y = F.hardswish(net.depthwise(F.relu6(net.expand(x := net.stem(x)))))
    y = y * torch.sigmoid(net.excite(net.squeeze(y.mean((2, 3), keepdim=True)).relu()))
    return net.last(x + net.project(y))


def concatenated(net, x):
    y = net.depthwise(net.expand(x := net.stem(x)).relu())
    return net.last(net.project(torch.cat([y[:, 7:], y[:, :7]], 1)) + x)


def broadcast(net, x):
    y = net.depthwise(net.expand(x := net.stem(x)).relu())
    return net.last(net.project(y * net.single(x).sigmoid()))


@pytest.mark.parametrize(
    ("forward", "shapes"),
    [
        (gated, {(12, 4), (32, 12), (32, 1), (8, 32), (32, 8), (12, 32), (5, 12)}),
        (concatenated, {(12, 4), (22, 12), (22, 1), (12, 22), (5, 12)}),
        (broadcast, {(12, 4), (22, 12), (22, 1), (1, 12), (12, 22), (5, 12)}),
    ],
)
def test_channels_are_padded_only_where_that_changes_no_output(forward, shapes, monkeypatch):
    sizes = {"expand": (10, 22), "squeeze": (22, 6), "excite": (6, 22), "project": (22, 10)}
    sizes |= {"stem": (3, 10), "single": (10, 1), "last": (10, 5)}
    parts = {name: nn.Conv2d(*size, 1) for name, size in sizes.items()}
    model = Net(forward, **parts, depthwise=nn.Conv2d(22, 22, 3, padding=1, groups=22))
    graph, padded = int8_file(model, x := torch.randn(16, 3, 8, 8))
    assert weight_shapes(graph) == shapes
    monkeypatch.setattr(int8, "pad_channels", lambda *_: None)
    graph, plain = int8_file(model, x)
    assert (10, 3) in weight_shapes(graph)
    # Two kernels may round a tie differently, which moves an output by a step of its range.
    assert (padded - plain).abs().max() <= 1.01 * (plain.max() - plain.min()) / 255


def test_a_float_layer_reads_its_input_unrounded_though_an_int8_layer_reads_it_too():
    def forward(net, x):
        x = net.stem(x)
        return net.last(net.detail(x)) + 0 * net.other(x)

    parts = {name: nn.Conv2d(4, 4, 1) for name in ("stem", "detail", "other", "last")}
    model, x = Net(forward, **parts), torch.randn(16, 4, 8, 8)
    model.stem.bias.data[:] = 200  # The signal is then far below one step of the stem's range.
    model.detail.bias.data -= model.detail.weight.data.flatten(1) @ model.stem.bias.data
    _, got = int8_file(model, x, ["stem.weight", "detail.weight"])
    wanted = model(x).detach()
    assert (got - wanted).norm() < 0.05 * (wanted - wanted.mean((0, 2, 3), keepdim=True)).norm()


@pytest.mark.parametrize(
    ("losses", "macs", "count"),
    [
        ([4, 3, 0, 3], [2, 1, 5, 92], 2),
        ([4, 3, 0, 3], [40, 1, 5, 54], 0),
        (np.ones(20), np.ones(20), 0),
        ([], [], 0),
    ],
)
def test_first_layers_go_back_to_float_first_if_they_are_harmful_and_cheap(losses, macs, count):
    assert (
        _harmful_start([LayerLoss("", *each) for each in zip(losses, macs, strict=True)]) == count
    )
