"""An exported file is right on whatever it takes, and the report names what it does not take."""

import json

import onnx
import onnxruntime
import pytest
import torch
from nets import Net, mlp
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._runtimes.onnxruntime.axes import variable_axes
from secateurs._runtimes.onnxruntime.export import export
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.protocol import ExportError


def call_of(*tensors):
    return Call(tensors, {})


def opened(exported):
    return Session(exported.file, sec.Target())


def assert_same(exported, model, *tensors, tolerance=1e-4):
    (got,) = opened(exported).outputs(call_of(*tensors))
    wanted = model(*tensors).detach()
    torch.testing.assert_close(got.float(), wanted.float(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("is_special", "length"),
    [
        (lambda n: n > 300, 301),
        pytest.param(lambda n: n < 3, 1, marks=pytest.mark.slow),
        pytest.param(lambda n: n % 11 == 0, 11, marks=pytest.mark.slow),
    ],
)
def test_an_axis_with_a_branch_on_its_length_is_fixed_and_named(is_special, length):
    def forward(net, x):
        return net.layer(-x if is_special(x.shape[1]) else x).mean(1)

    model = Net(forward, layer=nn.Linear(4, 2))
    exported = export(model, call_of(torch.randn(1, 16, 4)))
    assert opened(exported).input_shapes == [["batch", 16, 4]]
    (note,) = exported.notes
    assert "axis 1 of" in note and "fixed at length 16" in note and f"at {length}." in note
    assert_same(exported, model, torch.randn(5, 16, 4))
    assert export(model, call_of(torch.randn(1, 16, 4)), like=exported).notes == exported.notes


def test_nodes_and_edges_are_dynamic():
    def forward(net, x, edges, weights):
        messages = net.layer(x)[edges[0]] * weights[:, None]
        return x.scatter_add(0, edges[1, :, None].expand(-1, 4), messages)

    def graph(nodes, edges):
        return torch.randn(nodes, 4), torch.randint(nodes, (2, edges)), torch.rand(edges)

    model = Net(forward, layer=nn.Linear(4, 4))
    exported = export(model, call_of(*graph(9, 40)))
    assert exported.notes == ()
    for sizes in [(3, 5), (70, 31)]:
        assert_same(exported, model, *graph(*sizes))


def test_an_axis_that_only_the_data_can_vary_is_found():
    model = Net(lambda net, x, offsets: x + offsets.diff())
    small, large = (call_of(torch.randn(n), torch.randn(n + 1)) for n in (5, 9))
    assert variable_axes(model, small) == ()
    assert variable_axes(model, small, [large]) == (((0, 0),), ((1, 0),))


def test_a_fixed_batch_is_the_examples_and_is_named_in_the_saved_report(tmp_path):
    model = Net(lambda net, x: net.layers(x) / len(x), layers=mlp(4, 8, 2))
    sec.prune(model, torch.randn(1, 4)).save(tmp_path)
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()[0].shape == [1, 4]
    notes = json.loads((tmp_path / "report.json").read_text())["notes"]
    assert any("axis 0 of" in note and "fixed at length 1" in note for note in notes)


@pytest.mark.parametrize(
    ("dtype", "in_file"), [(torch.bfloat16, torch.float32), (torch.float16, torch.float16)]
)
def test_half_precision_is_computed_in_float32(dtype, in_file):
    model = Net(lambda net, x: net.layer(x.to(dtype) @ net.mix), layer=nn.Conv1d(3, 8, 3)).to(dtype)
    model.mix, x = torch.eye(5, dtype=dtype), torch.randn(2, 3, 5, dtype=dtype)
    exported = export(model, call_of(x))
    assert_same(exported, model, x, tolerance=0.02)
    assert opened(exported).outputs(call_of(x))[0].dtype == in_file
    assert {each.data_type for each in onnx.load(exported.file).graph.initializer} == {
        onnx.TensorProto.FLOAT
    }
    assert "float32" in exported.notes[0]
    assert model.layer.weight.dtype == model.mix.dtype == dtype


def last_state(net, packed, total):
    state = net.rnn(packed)[1]
    return (state[0] if isinstance(state, tuple) else state)[-1]


def mean_of_steps(net, packed, total):
    return pad_packed_sequence(net.rnn(packed)[0], batch_first=True)[0].mean(1)


def all_steps(net, packed, total):
    return pad_packed_sequence(net.rnn(packed)[0], total_length=total)[0]


@pytest.mark.parametrize(
    "read",
    [last_state, *(pytest.param(f, marks=pytest.mark.slow) for f in (mean_of_steps, all_steps))],
)
@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_packed_sequences(kind, read):
    def forward(net, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return read(net, packed, x.shape[1])

    model = Net(forward, rnn=kind(4, 6, 2, batch_first=True, bidirectional=True))
    exported = export(model, call_of(torch.randn(1, 7, 4), torch.tensor([7])))
    assert exported.notes == ()
    assert_same(exported, model, torch.randn(3, 9, 4), torch.tensor([2, 6, 4]))


@pytest.mark.slow
def test_lengths_that_python_reads_are_not_frozen_into_the_file():
    def forward(net, x, lengths):
        return last_state(net, pack_padded_sequence(x, lengths.tolist(), batch_first=True), None)

    with pytest.raises(ExportError):
        export(Net(forward, rnn=nn.GRU(4, 6)), call_of(torch.randn(2, 7, 4), torch.tensor([7, 3])))


def test_a_failed_export_prints_nothing_and_names_the_operator(capfd):
    model = Net(lambda net, x: torch.special.bessel_j0(x))
    with pytest.raises(ExportError, match=r"bessel_j0.*forward=") as caught:
        export(model, call_of(torch.randn(2, 3)))
    assert "\n" not in str(caught.value)
    assert tuple(capfd.readouterr()) == ("", "")
