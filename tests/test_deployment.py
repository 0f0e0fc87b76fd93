"""Labelled ONNX files, timed functions, detectors' outputs and other machines' profiles."""

import itertools
import json
import shutil
from ast import literal_eval
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from nets import mlp, shrink
from torch import nn
from users import run

import secateurs as sec
from secateurs._fit.output_loss import mean_squares
from secateurs._runtimes.onnxruntime import on_device

pytestmark = pytest.mark.usefixtures("quick_timing")


@pytest.fixture(scope="module")
def quantized():
    torch.manual_seed(0)
    options = {"size_mb": 0.1, "methods": ["int8"], "progress": False}
    return sec.shrink(mlp(16, 256, 256, 4), torch.randn(200, 16), **options)


def outputs(folder, x):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def test_labels_change_nothing_that_a_quantized_file_computes(quantized, tmp_path):
    labels = {"input_names": ["rows"], "output_names": ["scores"], "metadata": {"classes": [1, 2]}}
    quantized.save(plain := tmp_path / "plain")
    quantized.save(labelled := tmp_path / "labelled", opset=21, **labels)
    file = onnx.load(labelled / "model.onnx")
    assert (file.graph.input[0].name, file.graph.output[0].name) == ("rows", "scores")
    assert {each.key: each.value for each in file.metadata_props}["classes"] == "[1, 2]"
    assert {each.domain: each.version for each in file.opset_import}[""] == 21
    x = torch.randn(3, 16).numpy()
    np.testing.assert_array_equal(outputs(labelled, x), outputs(plain, x))
    size_mb = json.loads((labelled / "report.json").read_text())["candidate"]["size_mb"]
    assert size_mb == (labelled / "model.onnx").stat().st_size / 1e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_names": "rows"}, "must be a list of names"),
        ({"input_names": ["a", "b"]}, "needs a name for each"),
        ({"input_names": ["a"], "output_names": ["a"]}, "different names"),
        ({"metadata": ["a"]}, "must be a mapping"),
        ({"opset": 3}, "cannot be converted"),
        ({"inputs": torch.zeros(1, 16)}, "can take no other"),
    ],
)
def test_wrong_labels_leave_the_earlier_save(quantized, tmp_path, options, message):
    quantized.save(tmp_path)
    before = (tmp_path / "model.onnx").read_bytes()
    with pytest.raises(sec.SecateursError, match=message):
        quantized.save(tmp_path, **options)
    assert (tmp_path / "model.onnx").read_bytes() == before


def test_a_target_times_its_function_in_place_of_the_call():
    model, shapes = mlp(4, 8, 2), set()
    model[0].register_forward_pre_hook(lambda _, inputs: shapes.add(len(inputs[0])))
    target = sec.Target(runtime="torch", function=lambda model: model(torch.zeros(7, 4)))
    sec.measure([model], torch.zeros(1, 4), target=target)
    assert 7 in shapes
    broken = sec.Target(runtime="torch", function=lambda model: model.generate())
    with pytest.raises(sec.SecateursError, match="generate"):
        shrink(model, torch.randn(50, 4), params=0.5, target=broken)
    with pytest.raises(sec.SecateursError, match="needs runtime='torch'"):
        sec.Target(function=print)


def test_boxes_in_pixels_and_scores_count_alike():
    detections = torch.cat([300 * torch.rand(8, 4, 50), torch.rand(8, 20, 50) / 10], 1)
    weighed = detections.square() / mean_squares(detections)
    assert weighed[:, :4].sum() == pytest.approx(weighed[:, 4:].sum().item(), rel=1e-3)
    assert weighed.mean() == pytest.approx(1, rel=1e-3)
    assert mean_squares(logits := 30 * torch.randn(64, 10)) == logits.square().mean()


class TwoBranches(nn.Module):
    """The first branch runs on each of three tokens, and the second once on their mean."""

    def __init__(self):
        super().__init__()
        self.per_token, self.pooled = mlp(8, 128, 4), mlp(8, 128, 4)

    def forward(self, tokens):
        return self.per_token(tokens).sum(1) + self.pooled(tokens.mean(1))


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device") / "probe"
    model = "test_deployment:TwoBranches --input-shape 3,8"
    outcome = run(f"probe {model} --methods prune -o {folder}")
    assert outcome.exit_code == 0, outcome.output
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_device, "_SECONDS_EACH_INSTANCE", 0)
        return on_device.profile(folder, 1)


def on(profile, folder):
    (file := Path(folder, "profile.json")).write_text(json.dumps(profile))
    return sec.Target(profile=file)


def test_the_cut_falls_on_the_layers_that_are_slow_on_the_profiled_machine(
    profile, tmp_path, monkeypatch
):
    # On this clock every local timing is equal, so that only the profile tells models apart.
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)

    def made_up_ms(layer):
        """The pooled branch has a quarter of the MACs, but takes nearly all the time there."""
        rows, inputs, outputs, *_ = literal_eval(layer)
        return inputs * outputs * (1 if rows == 1 else 1e-4)

    other_machine = profile | {
        "machine": "armv7l",
        "layers": {layer: made_up_ms(layer) for layer in profile["layers"]},
        "models": {"float": {"latency_ms": 1536, "speedup": 1}},  # 12 ms for each pooled unit
    }
    target = on(other_machine, tmp_path)
    result = shrink(TwoBranches(), torch.randn(200, 3, 8), latency_ms=800, target=target)
    report, pooled_units = result.report.to_dict(), result.model.pooled[0].out_features
    assert 40 <= pooled_units <= 66
    assert result.model.per_token[0].out_features >= 112
    assert report["original"]["latency_ms"] == 1536
    assert report["candidate"]["latency_ms"] == pytest.approx(12 * pooled_units, rel=0.1)
    assert report["target"].items() >= {"predicted": True, "cpu": "armv7l", "threads": 1}.items()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"version": 2}, {}, "later release"),
        ({"layers": {"any": -1}}, {}, "is not a profile"),
        ({"model": "another"}, {}, "another model"),
        ({"shapes": [[1, 3]]}, {}, "other inputs"),
        ({}, {"methods": ["prune", "int8"]}, "no times for int8"),
    ],
)
def test_a_profile_that_does_not_fit_is_refused(profile, tmp_path, change, options, message):
    target = on(profile | change, tmp_path)
    with pytest.raises(sec.SecateursError, match=message):
        shrink(TwoBranches(), torch.randn(32, 3, 8), speedup=2, target=target, **options)


def test_the_check_on_the_device_fails_a_wrong_file_and_a_missed_budget(
    quantized, tmp_path, monkeypatch
):
    monkeypatch.setattr(on_device, "_SECONDS_EACH_INSTANCE", 0)
    quantized.save(small := tmp_path / "small")
    np.savez(tmp_path / on_device.EXAMPLES, **{"0_0": torch.randn(4, 16).numpy()})
    shutil.copyfile(small / "model.onnx", tmp_path / on_device.ORIGINAL)
    assert on_device.check(tmp_path, small, 1)["failed"] == []

    report = quantized.report.to_dict() | {"budget": {"latency_ms": 0}}
    sec.prune(mlp(16, 8, 4), torch.zeros(1, 16)).save(small)
    (small / "report.json").write_text(json.dumps(report))
    assert on_device.check(tmp_path, small, 1)["failed"] == ["outputs", "latency_ms"]
