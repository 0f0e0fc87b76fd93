"""What a call with no options does, and what its summary says."""

import json
import warnings

import numpy as np
import onnx
import pytest
import torch
from machines import Machine
from nets import mlp, same_weights, shrink
from PIL import Image
from torch import nn
from users import run

import secateurs as sec


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    return Machine(monkeypatch)


def network():
    """All its classes are about equally common."""
    torch.manual_seed(0)
    model = mlp(32, 128, 128, 8)
    model[-1].bias.data -= model(torch.randn(1000, 32)).mean(0).detach()
    return model


def test_without_a_budget_it_quantizes_to_portable_weights_and_cuts_nothing(tmp_path):
    model = network()
    result = sec.shrink(model, torch.randn(300, 32), progress=False)
    report = result.report.to_dict()
    assert report["compression"]["methods"] == ["int8"] and report["output_error"] < 0.05
    assert same_weights(result.model, model)
    result.save(tmp_path)
    arrays = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "model.onnx").graph.initializer)
    assert max(np.abs(each).max() for each in arrays if each.dtype == np.int8) in (63, 64)


def test_without_a_budget_a_precision_that_is_slower_leaves_the_model_as_it_is(machine):
    machine.quantized_share = 1.2
    result = sec.shrink(network(), torch.randn(300, 32), progress=False)
    assert str(result.report).startswith("The model is unchanged.")


def test_layers_stay_in_float_where_a_small_error_is_still_too_much(monkeypatch):
    """Logits with a large offset make any error look small."""
    model, data = network(), torch.randn(400, 32)
    first = sec.shrink(model, data, progress=False).report.to_dict()
    assert first["output_error"] < 0.03 and not first["compression"].get("float_layers")
    monkeypatch.setattr("secateurs._search.trials._SLIGHT", 0.7 * first["output_error"] ** 2)
    used = sec.shrink(model, data, progress=False).report.to_dict()["compression"]
    assert used["methods"] == ["int8"] and used["float_layers"]


def test_a_method_that_loses_quality_needs_a_budget():
    with pytest.raises(sec.SecateursError, match="needs a budget"):
        sec.shrink(network(), torch.randn(300, 32), methods="prune")


def test_only_a_limit_that_was_given_is_judged(trained):
    model, images, labels = trained
    plain, limited = (shrink(model, (images, labels), macs=0.7, **x) for x in ({}, {"max_drop": 1}))
    assert "as fast, in" in str(plain.report).splitlines()[0]
    assert not {"PASS:", "FAIL:", "UNDECIDED:"} & {*str(plain.report).split()}
    assert plain.report.to_dict()["verdict"] in ("pass", "undecided")
    assert str(limited.report).startswith("PASS")
    assert len(str(plain.report).splitlines()) <= 24


def test_without_labels_changed_answers_are_not_called_lost_accuracy(trained):
    summary = str(shrink(trained[0], trained[1], macs=0.15).report)
    assert "not lost accuracy" in summary and "(examples, labels)" in summary
    summary = str(shrink(trained[0], trained[1], macs=0.9).report)
    assert "None of the 120 answers changed." in summary and "near ties" not in summary


def test_a_ruined_result_warns_unless_max_drop_allows_it():
    model, x = network(), torch.randn(1000, 32)
    data = x, model(x).argmax(1)
    with pytest.warns(UserWarning, match="lost too much"):
        assert shrink(model, data, params=0.01).report.to_dict()["ruinous"]
    with warnings.catch_warnings(action="error"):
        shrink(model, data, params=0.01, max_drop=0.9)
        assert not shrink(model, data, params=0.98).report.to_dict()["ruinous"]


def test_the_command_saves_a_ruined_result_and_exits_with_3(tmp_path):
    x = torch.randn(1000, 32)
    np.savez(data := tmp_path / "data.npz", x=x, y=network()(x).argmax(1))
    command = f"shrink test_defaults:network --data {data} --runtime torch --params 0.01"
    ruined = run(f"{command} -o {tmp_path}/a")
    assert ruined.exit_code == 3 and "lost too much" in ruined.stderr
    assert json.loads((tmp_path / "a/report.json").read_text())["ruinous"]
    assert run(f"{command} --max-drop 0.9 -o {tmp_path}/b").exit_code == 0


def test_without_a_budget_only_the_photographs_that_are_needed_are_decoded(tmp_path, monkeypatch):
    (photos := tmp_path / "photos").mkdir()
    for number, pixels in enumerate(torch.randint(256, (1000, 16, 16, 3), dtype=torch.uint8)):
        Image.fromarray(pixels.numpy()).save(photos / f"{number}.png")
    opened, open_image = set(), Image.open
    monkeypatch.setattr(Image, "open", lambda file: opened.add(file) or open_image(file))
    assert run(f"shrink test_defaults:cnn --data {photos} -o {tmp_path}/a").exit_code == 0
    report = json.loads((tmp_path / "a/report.json").read_text())
    assert (report["calibration_examples"], report["examples"]) == (384, 200)
    assert 584 <= len(opened) < 650


def cnn():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.Flatten())
