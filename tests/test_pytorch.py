"""The speed that PyTorch gives without a cut: 16 bits, float8 and compiling."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from nets import ON_TORCH, Net, mlp

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")

RELEASED = Path(__file__).with_name("released") / "precision-1"

needs_float8 = pytest.mark.skipif(
    not (torch.cuda.is_available() and find_spec("torchao")), reason="needs a GPU and torchao"
)


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def as_the_readme_says(folder, original, x):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)
    exec(
        code.replace('"."', repr(str(folder))),
        found := {"original": original, "args": [x], "kwargs": {}},
    )
    return found["outputs"]


@pytest.mark.parametrize(
    "method", ["bfloat16", "float16", pytest.param("float8", marks=needs_float8)]
)
def test_fewer_bits_take_and_return_the_originals_type(method, tmp_path):
    device = "cuda" if method == "float8" else "cpu"
    model, x = mlp(16, 256, 256, 4).to(device), torch.randn(200, 16, device=device)
    target = sec.Target(runtime="torch", device=device)
    options = {"methods": method, "target": target, "eval_data": x[:50], "progress": False}
    result = sec.shrink(model, x[50:], size_mb=0.15, **options)
    result.save(tmp_path)
    report = result.report.to_dict()
    assert report["compression"]["methods"] == [method]
    assert (tmp_path / "model.safetensors").stat().st_size == 1e6 * report["candidate"]["size_mb"]
    assert not (tmp_path / "model.onnx").exists()
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    assert {each.element_size() for each in result.model.parameters()} == {2}

    outputs = as_the_readme_says(tmp_path, model, x[:50])
    assert outputs.dtype == result.model(x).dtype == torch.float32
    moved = error(outputs, model(x[:50]))
    assert moved == pytest.approx(report["output_error"], rel=0.3)
    low, high = {"bfloat16": (1e-3, 0.01), "float16": (1e-4, 1e-3), "float8": (0.01, 0.1)}[method]
    assert low < moved < high


def test_a_model_that_cannot_run_in_16_bits_is_cut_in_its_own_type():
    model = Net(lambda net, x: net.layers(x.float()), layers=mlp(16, 128, 128, 4))
    options = {"methods": ("bfloat16", "prune"), "target": ON_TORCH, "progress": False}
    report = sec.shrink(model, torch.randn(200, 16), size_mb=0.06, **options).report.to_dict()
    assert report["compression"]["methods"] == ["prune"]
    assert any("does not run in bfloat16" in note for note in report["notes"])


@pytest.mark.slow
def test_compiling_comes_before_a_cut_and_the_readme_compiles_too(tmp_path):
    def many_small_steps(net, x):
        for _ in range(100):
            x = (x + 0.01).tanh() * 1.2
        return net.layers(x)

    x = torch.randn(200, 16)
    for number in range(2):  # A second model must not get the first one's frozen weights.
        model = Net(many_small_steps, layers=mlp(16, 64, 4))
        options = {"methods": ("compile", "prune"), "target": ON_TORCH, "progress": False}
        result = sec.shrink(model, x, speedup=1.5, **options)
        report = result.report.to_dict()
        assert report["compression"]["methods"] == ["compile"] and report["output_error"] < 1e-4
        result.save(folder := tmp_path / str(number))
        assert "torch.compile" in (folder / "README.md").read_text()
        assert error(as_the_readme_says(folder, model, x[:1]), model(x[:1])) < 1e-4


def test_these_methods_need_pytorch_as_the_runtime():
    with pytest.raises(sec.SecateursError, match="'compile' needs runtime='torch'"):
        sec.shrink(mlp(4, 8, 2), torch.randn(50, 4), methods="compile")
    with pytest.raises(sec.SecateursError, match="float8 needs a GPU"):
        sec.shrink(mlp(4, 8, 2), torch.randn(50, 4), methods="float8", target=ON_TORCH)


def test_a_released_folder_opens_in_its_precision():
    small = sec.load(RELEASED, mlp(4, 32, 2))
    assert small[0].weight.dtype == torch.bfloat16
    assert small(torch.ones(1, 4)).dtype == torch.float32


def test_a_damaged_precision_is_refused(tmp_path):
    for file in RELEASED.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "precision.json").write_text('{"format": 2}')
    with pytest.raises(sec.SecateursError, match="later version"):
        sec.load(tmp_path, mlp(4, 32, 2))
