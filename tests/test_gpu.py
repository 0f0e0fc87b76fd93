"""Work on a GPU, run by `make test-gpu`. The tests with a mocked runtime need none."""

import copy
from types import SimpleNamespace
from unittest import mock

import onnxruntime
import pytest
import torch
from battery import check_onnx
from nets import Net, ResidualNet, blobs, mlp, size

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._runtimes.onnxruntime.axes import resized
from secateurs._runtimes.onnxruntime.export import export
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.onnxruntime.source import _converted

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU here")
needs_gpu_provider = pytest.mark.skipif(
    CUDA not in onnxruntime.get_available_providers(), reason="onnxruntime-gpu is not installed"
)


@pytest.fixture
def runtime(monkeypatch):
    """Return the mocked session of an ONNX Runtime that lists CUDA."""
    session = mock.Mock()
    session.get_inputs.return_value = [SimpleNamespace(name="x", shape=["batch", 3])]
    session.get_outputs.return_value = [SimpleNamespace(name="y")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *_: session)
    monkeypatch.setattr(onnxruntime, "OrtValue", mock.Mock())
    return session


def test_a_session_that_fell_back_to_the_cpu_is_refused(runtime, tmp_path):
    runtime.get_providers.return_value = [CPU]
    with pytest.raises(sec.SecateursError, match="could not load it for 'cuda:0'"):
        Session(tmp_path / "model.onnx", sec.Target(device="cuda:0"))


def test_a_timed_call_copies_nothing_and_waits_for_the_gpu(runtime, tmp_path):
    runtime.get_providers.return_value = [CUDA, CPU]
    session = Session(tmp_path / "model.onnx", sec.Target(device="cuda:1"))
    run = session.opened(Call((torch.ones(2, 3),), {}))
    run(), run()
    binding = runtime.io_binding.return_value
    (copied,) = onnxruntime.OrtValue.ortvalue_from_numpy.call_args_list
    assert copied.args[1:] == ("cuda", 1)
    binding.bind_output.assert_called_once_with("y", "cuda", 1)
    assert runtime.run_with_iobinding.call_count == binding.synchronize_outputs.call_count == 2
    runtime.run.assert_not_called()


def test_plain_tensor_attributes_change_device_with_the_weights():
    model = Net(None, layers=mlp(2, 2), offset=torch.ones(2), cache={"grid": [torch.ones(2)]})
    _converted(model, lambda tensor: tensor.to("meta"))
    assert (
        model.layers[0].weight.is_meta and model.offset.is_meta and model.cache["grid"][0].is_meta
    )


def test_inputs_are_resized_on_their_own_device():
    (x,) = resized(Call((torch.ones(2, 3, device="meta"),), {}), {((0, 0),): 5}).args
    assert x.is_meta and x.shape == (5, 3)


@needs_gpu
@pytest.mark.parametrize("tf32", [False, True])
def test_prune_cuts_as_it_does_on_the_cpu(tf32, trained, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", tf32)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    model, x = trained[0], trained[1][:4]
    expected = sec.prune(model, x, remove=0.5)
    result = sec.prune(copy.deepcopy(model).cuda(), x.cuda(), remove=0.5)
    assert result.plan.kept == expected.plan.kept
    assert all(each.is_cuda for each in result.model.parameters())
    torch.testing.assert_close(result.model(x.cuda()).cpu(), expected.model(x), atol=0.05, rtol=0)
    assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == tf32


@needs_gpu
@pytest.mark.usefixtures("quick_timing")
@pytest.mark.parametrize("name", ["torch", pytest.param("onnxruntime", marks=needs_gpu_provider)])
def test_shrink_measures_on_the_gpu_and_names_it(name, tmp_path):
    model, (images, _) = ResidualNet().eval().cuda(), blobs(100)
    target = sec.Target(runtime=name, device="cuda:0", batch_size=4)
    result = sec.shrink(model, images, params=0.6, target=target, progress=False)
    assert size(result.model) <= 0.6 * size(model)
    measured_on = result.report.to_dict()["target"]
    assert (measured_on["runtime"], measured_on["device"]) == (name, "cuda:0")
    assert torch.cuda.get_device_name(0) in measured_on.values()
    result.save(tmp_path, opset=20)
    result.model.cpu()
    check_onnx(result, images[:3], tmp_path)


@needs_gpu
def test_a_model_on_the_gpu_exports_with_its_plain_tensors():
    offset = torch.randn(4, device="cuda")
    model = Net(
        lambda net, x: net.layers(x + net.offset), layers=mlp(4, 8, 2), offset=offset
    ).cuda()
    x = torch.randn(5, 4, device="cuda")
    exported = export(model, Call((x[:1],), {}))
    (got,) = Session(exported.file, sec.Target()).outputs(Call((x,), {}))
    torch.testing.assert_close(got, model(x).detach().cpu(), atol=1e-2, rtol=0)
    assert model.offset.is_cuda and model.layers[0].weight.is_cuda
