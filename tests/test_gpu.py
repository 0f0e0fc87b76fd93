"""Work on a GPU, run by `make test-gpu`. Those without a mark need none."""

import copy
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from battery import check_onnx
from machines import time_layers_by
from nets import Net, ResidualNet, blobs, enlivened, mlp, shrink, size
from onnx import numpy_helper
from reduced import smooth_images

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._runtimes.onnxruntime import sessions
from secateurs._runtimes.onnxruntime.axes import resized
from secateurs._runtimes.onnxruntime.export import export
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.onnxruntime.source import _converted
from secateurs._runtimes.pytorch.runtime import TorchRuntime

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


@pytest.mark.parametrize("device", ["cuda:99", "meta", "graphics"])
def test_a_work_device_that_cannot_be_used_is_named(device):
    model, x = mlp(4, 16, 2), torch.randn(40, 4)
    calls = (
        (sec.shrink, [x]),
        (sec.explore, [x]),
        (sec.audit, [model, x]),
        (sec.distill, [model, x]),
    )
    for call, arguments in calls:
        with pytest.raises(sec.SecateursError, match=f"work_device='{device}' cannot be used"):
            call(model, *arguments, work_device=device)


@pytest.mark.usefixtures("quick_timing")
@pytest.mark.parametrize("is_bound_by_launches", [True, False])
def test_fewer_pixels_gain_nothing_where_time_follows_the_kernels(
    is_bound_by_launches, monkeypatch
):
    def stop(trials, _):
        raise LookupError(trials.space.latency(trials.space.baseline.artifact, 10))

    def milliseconds(kernel):
        return 1 if is_bound_by_launches else 1e-3 * math.prod(kernel.weight_shape)

    time_layers_by(monkeypatch, milliseconds)
    monkeypatch.setattr(TorchRuntime, "launches_kernels", True)
    monkeypatch.setattr("secateurs._api.shrink.search", stop)
    with pytest.raises(LookupError) as caught:
        shrink(ResidualNet().eval(), smooth_images(40), speedup=2, methods="resolution")
    time_left = caught.value.args[0].time_at(np.array(0.25))
    assert time_left == pytest.approx(1 if is_bound_by_launches else 0.25, abs=0.05)


def with_memory_for(examples):
    def forward(net, x):
        if len(x) > examples:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return net.layers(x)

    return Net(forward, layers=mlp(8, 64, 64, 4))


@pytest.mark.parametrize("steps", [0, 3])
def test_when_memory_runs_out_batches_get_smaller(steps):
    model = with_memory_for(5)
    result = shrink(model, torch.randn(200, 8), params=0.5, steps=steps)
    assert size(result.model) <= 0.5 * size(model)


def test_a_model_that_never_fits_gets_the_remedy():
    with pytest.raises(sec.SecateursError, match="work_device='cpu'"):
        shrink(with_memory_for(0), torch.randn(200, 8), params=0.5)


@pytest.mark.usefixtures("quick_timing")
@pytest.mark.parametrize("method", ["int8", "float16"])
def test_a_file_for_a_gpu_keeps_to_what_tensorrt_takes(method, monkeypatch, tmp_path):
    on_the_cpu = sessions.open_on_target
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(Session, "bound", lambda *_: lambda: None)
    monkeypatch.setattr(
        sessions, "open_on_target", lambda file, _, *more, **named: on_the_cpu(file, sec.Target())
    )
    head = torch.nn.LayerNorm(6), mlp(6, 256, 256, 4)
    model = enlivened(torch.nn.Sequential(ResidualNet(), *head))
    x, target = blobs(100)[0], sec.Target(device="cuda:0")
    options = {"methods": method, "target": target, "work_device": "cpu", "progress": False}
    sec.shrink(model, x, size_mb=2.6e-6 * size(model), **options).save(tmp_path)

    graph = onnx.load(tmp_path / "model.onnx").graph
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    kinds = {node.op_type for node in graph.node}
    assert {node.domain for node in graph.node} == {""}
    assert "LayerNormalization" in kinds
    assert not any("Integer" in x or x.startswith(("QLinear", "Dynamic")) for x in kinds)
    zeros = [constants[x.input[2]] for x in graph.node if x.op_type.endswith("uantizeLinear")]
    assert bool(zeros) == (method == "int8")
    assert all(each.dtype == "int8" and not each.any() for each in zeros)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=[CPU])
    (found,) = session.run(None, {graph.input[0].name: x.numpy()})
    expected = model(x).detach()
    assert (torch.from_numpy(found) - expected).norm() < 0.05 * expected.norm()


@needs_gpu
@pytest.mark.usefixtures("quick_timing")
def test_work_on_the_gpu_gives_a_model_on_the_cpu_that_is_as_good(trained):
    model, x = trained[0], trained[1]
    results = [shrink(model, x, macs=0.5, steps=5, work_device=each) for each in ("cpu", None)]
    assert all(each.is_cpu for each in results[1].model.parameters())
    on_cpu, on_gpu = ((each.model(x) - model(x)).norm().item() for each in results)
    assert on_gpu < 1.5 * on_cpu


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
