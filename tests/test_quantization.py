"""A made-up machine gives the times, so that no test depends on this one's."""

from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from machines import Machine
from nets import Net, mlp, same_weights, shrink, size
from torch import nn

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._store.memo import remembering


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    return Machine(monkeypatch)


class Saved:
    def __init__(self, folder, model, data, **options):
        self.result = sec.shrink(model, data, progress=False, **options)
        self.result.save(folder / "small")
        self.report, self.file = self.result.report.to_dict(), folder / "small/model.onnx"
        self._original = model
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(folder / "run.onnx"), 4
        self._session = onnxruntime.InferenceSession(self.file, options)
        graph = onnx.load(folder / "run.onnx").graph
        self.kernels = Counter(node.op_type for node in graph.node)
        constants = {each.name for each in graph.initializer}
        unpacked = {node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
        self.unpacked_in_every_call = unpacked & constants

    def error(self, x):
        (found, *_), wanted = self._session.run(None, {self._input: x.numpy()}), self._original(x)
        return ((torch.from_numpy(found) - wanted).std() / wanted.std()).item()

    @property
    def _input(self):
        return self._session.get_inputs()[0].name


def test_convolutions_run_in_int8_after_pruning(trained, tmp_path):
    model, images, labels = trained
    data = {"data": images[:200], "eval_data": (images[200:], labels[200:])}
    saved = Saved(tmp_path, model, **data, speedup=3.5, methods=("prune", "int8"))
    assert saved.report["compression"]["methods"] == ["prune", "int8"]
    assert saved.report["speedup"] >= 3.5
    assert saved.kernels["QLinearConv"] > 0
    assert not saved.unpacked_in_every_call
    assert saved.report["candidate"]["accuracy"] > saved.report["original"]["accuracy"] - 0.02
    assert saved.error(images[200:]) == pytest.approx(saved.report["output_error"], rel=0.2)
    assert same_weights(sec.load(tmp_path / "small", model), saved.result.model)


def with_an_outlier():
    model = mlp(32, 64, 64, 64, 4)
    model[2].bias.data[0], model[4].weight.data[:, 0] = 500, 0
    return model, torch.randn(300, 32)


@pytest.mark.parametrize("after_norm", [False, True])
def test_smoothing_keeps_a_layer_with_an_outlier_among_its_inputs_in_int8(after_norm, tmp_path):
    model, x = with_an_outlier()
    if after_norm:
        model[2].bias.data[0], model[3] = 0, nn.LayerNorm(64)
        model[3].weight.data[0] = 500
    saved = Saved(tmp_path, model, x, speedup=1.5, methods="int8")
    assert saved.report["compression"]["float_layers"] == []
    assert saved.error(x) < 0.05
    graph = onnx.load(saved.file).graph
    read = {node.input[0] for node in graph.node if node.op_type == "DynamicQuantizeLinear"}
    assert read >= {node.output[0] for node in graph.node if node.op_type == "LayerNormalization"}


def test_smoothing_does_not_amplify_a_channel_that_was_only_quiet_in_the_examples(tmp_path):
    model, x = mlp(64, 64), torch.randn(300, 64)
    x[:, 0], x[:, 1], model[0].weight.data[:, 0] = 100, 0, 0
    saved = Saved(tmp_path, model, x, size_mb=0.012, methods="int8")
    assert saved.report["compression"]["float_layers"] == []
    x[:, 1] = 4
    assert saved.error(x) < 0.015  # Amplified, that channel would double the error.


@pytest.mark.parametrize(
    ("options", "most_bytes", "most_error"),
    [
        ({"speedup": 1.5, "methods": "int8"}, 1.2e6, 0.02),
        ({"size_mb": 0.75, "methods": "int4"}, 0.75e6, 0.15),
    ],
)
def test_a_large_table_is_packed_and_only_its_rows_in_a_call_are_unpacked(
    options, most_bytes, most_error, tmp_path
):
    model = nn.Sequential(nn.Embedding(9000, 120), nn.Linear(120, 64))
    saved = Saved(tmp_path, model, ids := torch.randint(9000, (40, 6)), **options)
    assert saved.file.stat().st_size <= most_bytes
    assert (tmp_path / "run.onnx").stat().st_size < 1.1 * most_bytes
    assert saved.error(ids) < most_error


def test_without_smoothing_a_layer_with_an_outlier_stays_in_float(monkeypatch, tmp_path):
    monkeypatch.setattr("secateurs._runtimes.onnxruntime.quantize.smoothing._STRENGTHS", ())
    model, x = with_an_outlier()
    portable = sec.Target(portable=True)
    saved = Saved(tmp_path, model, x, speedup=1.5, methods="int8", target=portable)
    assert "4.weight" in saved.report["compression"]["float_layers"]
    assert saved.report["compression"]["quantization"] == "dynamic int8"
    assert saved.error(x) < 0.1
    assert same_weights(saved.result.model, model)
    weights = [t for t in onnx.load(saved.file).graph.initializer if t.data_type == t.INT8]
    assert max(abs(onnx.numpy_helper.to_array(each)).max() for each in weights) == 64


def test_an_lstm_is_quantized(tmp_path):
    parts = {"lstm": nn.LSTM(8, 64, batch_first=True), "head": nn.Linear(64, 3)}
    model, x = Net(lambda net, x: net.head(net.lstm(x)[0][:, -1]), **parts), torch.randn(60, 5, 8)
    saved = Saved(tmp_path, model, x, speedup=1.5, methods=["int8"])
    assert saved.kernels["DynamicQuantizeLSTM"] == 1
    assert saved.error(x[:, :3]) < 0.1


def test_int8_that_is_slower_is_used_only_for_size(machine, tmp_path):
    machine.quantized_share = 1.2
    model, x = mlp(32, 256, 256, 4), torch.randn(100, 32)
    report = sec.shrink(model, x, speedup=2, methods=("prune", "int8"), progress=False).report
    assert report.to_dict()["compression"]["methods"] == ["prune"]
    assert "0.83x as fast" in str(report)
    saved = Saved(tmp_path, model, x, size_mb=0.1, methods=["int8"])
    assert saved.file.stat().st_size <= 100_000


def test_four_bits_take_tables_convolutions_and_tied_heads(tmp_path):
    def function(net, ids):
        x = net.mix(net.table(ids).mT).mT
        return net.head(x + net.feed(x))

    parts = {"table": nn.Embedding(700, 96), "head": nn.Linear(96, 700, bias=False)}
    model = Net(function, **parts, mix=nn.Conv1d(96, 96, 3, padding=1), feed=mlp(96, 300, 96))
    model.head.weight, ids = model.table.weight, torch.randint(700, (100, 12))
    errors = []
    for size_mb in (0.115, 0.17):
        saved = Saved(tmp_path, model, ids, size_mb=size_mb, methods=["int4"])
        assert 0.85 < saved.file.stat().st_size / (size_mb * 1e6) <= 1
        errors.append((saved.error(ids), saved.kernels["MatMulNBits"]))
        assert not saved.kernels["Floor"], "unpacking is done once, as the file is opened"
    assert 0.2 > errors[0][0] > 2 * errors[1][0]
    assert errors[0][1] >= 2


def test_a_size_below_four_bits_is_reached_by_pruning_too(tmp_path):
    model, x = mlp(128, 512, 512, 4), torch.randn(300, 4) @ torch.randn(4, 128)
    saved = Saved(tmp_path, model, x, size_mb=0.05, methods=("prune", "int4"))
    assert saved.report["compression"]["methods"] == ["prune", "int4"]
    assert saved.file.stat().st_size <= 50_000
    assert saved.error(x) < 0.3


def test_max_drop_takes_the_fastest_that_passes_and_reports_on_other_examples(trained):
    model, images, labels = trained
    options = {"eval_data": (images[200:], labels[200:]), "target": sec.Target(runtime="torch")}
    report = shrink(model, images[:200], max_drop=0.03, **options).report.to_dict()
    (chosen,) = (point for point in report["frontier"] if point["chosen"])
    assert chosen["speedup"] == report["speedup"] > 2
    assert max(chosen["drop"], report["drop"]) <= 0.03
    assert report["frontier"][0]["speedup"] > chosen["speedup"]
    assert report["examples"] == 200


def test_the_search_tells_calls_apart_that_differ_only_in_a_plain_argument():
    outputs = remembering(lambda call: [call.args[0] * call.kwargs["gain"]])
    calls = [Call((torch.ones(1),), {"gain": gain}) for gain in (1, 2, 1)]
    assert [outputs(call)[0].item() for call in calls] == [1, 2, 1]


def test_a_metric_function_gets_the_quantized_model_and_two_parts_of_the_data():
    model, x, seen = mlp(16, 64, 2), torch.randn(200, 16), set()

    def exactness(candidate, data):
        seen.add(frozenset(data[:, 0].tolist()))
        return -(candidate(data) - model(data)).abs().max()

    def methods(max_drop):
        options = {"metric": exactness, "methods": ["int8"], "progress": False}
        report = sec.shrink(model, x, max_drop=max_drop, **options).report
        assert "could not tell noise from harm" in str(report)
        return report.to_dict()["compression"]["methods"]

    assert (methods(1e-5), methods(1)) == ([], ["int8"])
    assert len(seen) == 2
    assert not frozenset.intersection(*seen)


def test_max_drop_beside_another_budget_only_constrains():
    model, x = mlp(16, 64, 8), torch.randn(400, 16)
    options = {"target": sec.Target(runtime="torch"), "progress": False}
    assert size(sec.shrink(model, x, params=0.9, max_drop=1, **options).model) > 0.8 * size(model)
    with pytest.raises(sec.BudgetError, match=r"max_drop=0\.01 was asked"):
        sec.shrink(model, x, params=0.05, max_drop=0.01, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["int8"], "target": sec.Target(runtime="torch")}, "int8 lives only in"),
        ({"methods": ["int4"], "target": sec.Target(device="cuda")}, "CPU kernels"),
        ({"methods": ["int8"], "macs": 0.5}, "neither MACs nor parameters"),
        ({"methods": ["int3"]}, "methods takes one or more of"),
        ({"methods": []}, "methods takes one or more of"),
        ({"max_drop": -1}, "max_drop must be"),
    ],
)
def test_what_cannot_run_is_refused_before_the_data_is_read(options, message):
    with pytest.raises(sec.SecateursError, match=message):
        sec.shrink(mlp(4, 8, 2), None, speedup=2, **options)


@pytest.mark.parametrize(
    "options", [{"methods": ["int8"], "size_mb": 0.1}, {"methods": ["int4"], "size_mb": 0.06}]
)
def test_a_model_beyond_one_file_is_quantized_with_external_weights(
    options, tmp_path, monkeypatch, quick_timing
):
    monkeypatch.setattr("secateurs._runtimes.onnxruntime.quantize.files._LARGEST_SINGLE_FILE", 0)
    model = nn.Sequential(
        nn.Conv1d(16, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 256), nn.Linear(256, 8)
    )
    x = torch.randn(128, 16, 6)
    sec.shrink(model, x, progress=False, **options).save(tmp_path)
    assert (
        sum(file.stat().st_size for file in tmp_path.glob("model.onnx*"))
        <= options["size_mb"] * 1e6
    )
    assert (tmp_path / "model.onnx.data").stat().st_size > 30_000
    assert (
        sec.audit(model, tmp_path / "model.onnx", x, progress=False).to_dict()["output_error"]
        < 0.15
    )


def test_float16_halves_the_file_and_leaves_a_layer_that_overflows_in_float32(
    tmp_path, quick_timing
):
    model = nn.Sequential(*(each for _ in range(5) for each in (nn.Linear(64, 64), nn.ReLU())))
    model[2].weight.data *= 1e6
    model[4].weight.data /= 1e6
    x = torch.randn(128, 64)
    result = sec.shrink(model, x, size_mb=0.07, methods=["float16"], progress=False)
    result.save(tmp_path)
    report = result.report.to_dict()
    assert report["compression"]["float_layers"] == ["2.weight", "4.weight"]
    assert report["output_error"] < 5e-3
    stored = Counter(
        x.data_type
        for x in onnx.load(tmp_path / "model.onnx").graph.initializer
        if len(x.dims) == 2
    )
    assert stored == {onnx.TensorProto.FLOAT16: 3, onnx.TensorProto.FLOAT: 2}


def test_a_protected_convolution_between_int8_ones_runs_in_float(trained, tmp_path):
    model, images, _ = trained
    options = {"size_mb": 0.07, "methods": ("int8",), "protect": ["blocks.0.second"]}
    saved = Saved(tmp_path, model, images[:200], **options)
    assert saved.kernels["QLinearConv"] == 4
