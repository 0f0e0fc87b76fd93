import contextlib
import copy
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import safetensors.torch
import torch
from battery import check_onnx
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Net, ResidualNet, blobs, fit, mlp, same_weights, shrink
from oracle import gap
from test_released_formats import FOLDERS, original_of
from torch import nn

import secateurs as sec
from secateurs._data.checksum import checksum
from secateurs._data.models import weights_file

FILES = {"model.onnx", "model.safetensors", "plan.json", "report.json", "report.html", "README.md"}
PLAN_FORMATS = [folder for folder in FOLDERS if folder.name.removeprefix("format-").isdigit()]


@pytest.fixture(scope="module")
def result(trained):
    return shrink(trained[0], trained[1:], macs=0.5, max_examples=64, target=None)


@pytest.fixture
def saved(result, tmp_path):
    result.save(tmp_path / "small")
    return tmp_path / "small"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def python(code, *args):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])
    }
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, args)], env=environment, check=False
    )


def test_the_folder(result, saved, trained):
    assert contents(saved).keys() == FILES
    assert json.loads((saved / "report.json").read_text()) == result.report.to_dict()
    for private in (Path(__file__).parent, Path(torch.__file__).parent, "nets.py"):
        assert not any(str(private).encode() in content for content in contents(saved).values())
    for inputs in (trained[1][:1], trained[1][:7], torch.randn(2, 3, 11, 9)):
        check_onnx(result, inputs, saved)


def test_identical_outputs_in_a_new_process(result, saved, tmp_path):
    code = """
import sys, torch, nets, secateurs
torch.save(secateurs.load(sys.argv[1], nets.ResidualNet())(nets.blobs(5)[0]), sys.argv[2])
"""
    assert python(code, saved, tmp_path / "out").returncode == 0
    assert torch.equal(torch.load(tmp_path / "out"), result.model(blobs(5)[0]))


def test_onnx_names(tmp_path):
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp(4, 8, 4)

        def forward(self, first, second):
            return self.net(first), self.net(second), {"extra": first.sum(1)}

    sec.prune(Named(), (torch.randn(1, 4), torch.randn(1, 4))).save(tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [each.name for each in session.get_inputs()] == ["first", "second"]
    assert [each.name for each in session.get_outputs()] == ["output", "output_1", "extra"]
    assert session.get_inputs()[0].shape == ["batch", 4]


def test_a_model_with_a_fixed_batch_size_exports(tmp_path):
    model, x = Net(lambda m, x: m.net(x.view(3, 4)), net=mlp(4, 8, 2)), torch.randn(3, 4)
    result = sec.prune(model, x)
    result.save(tmp_path)
    check_onnx(result, x, tmp_path)


def test_plans_compose(trained, tmp_path):
    model, x = trained[0], trained[1][:2]
    sec.prune(model, x).save(tmp_path)
    twice = sec.prune(sec.prune(sec.load(tmp_path, ResidualNet()), x).model, x)
    twice.save(tmp_path)
    assert twice.model.head.in_features == 7
    assert same_weights(sec.load(tmp_path, ResidualNet()), twice.model)
    assert gap(model, twice, x) < 1e-10


def test_training_drops_the_stale_figures(trained, tmp_path, quick_timing):
    model, images, labels = trained
    result = shrink(model, (images, labels), macs=0.5, max_examples=32, target=None)
    fit(result.model.train(), images, labels, steps=3)
    result.save(tmp_path)
    check_onnx(result, images[:4], tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["candidate"].keys() == {"macs", "params"}
    assert "churn" not in report
    assert same_weights(sec.load(tmp_path, ResidualNet()), result.model)


def test_the_wrong_model_is_told_the_first_tensor_that_differs(result, saved):
    extra = ResidualNet()
    extra.more = nn.Linear(1, 1)
    for model, message in [
        (ResidualNet(32), r"'stem.0.weight' has the shape \[32, 3, 3, 3\], but \[24, 3, 3, 3\]"),
        (mlp(2, 2), "no tensor 'stem.0.weight'"),
        (extra, "extra tensor 'more.weight'"),
        (result.model, "original, uncut"),
    ]:
        with pytest.raises(sec.SecateursError, match=message):
            sec.load(saved, model)


def with_cut(**changes):
    return lambda plan: plan | {"cuts": [plan["cuts"][0] | changes]}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan | {"format": 99}, "Upgrade"),
        (lambda plan: [], "damaged"),
        (with_cut(kept={"head.weight": {"1": [3, 2]}}), "ascending"),
        (with_cut(kept={"head.weight": {"1": [999]}}), "does not fit"),
        (with_cut(stand_ins={"blocks.0": ["input", 10**12]}), "too many values"),
        (lambda plan: plan | {"cuts": plan["cuts"] * 1001}, "over 1,000 cuts"),
        (lambda plan: plan | {"kept": {"head.weight": {"1": [999]}}}, "parts disagree"),
        (with_cut(kept={}), "do not fit its plan"),
        (with_cut(integers={"__class__.dump_patches": 1}), "does not fit"),
    ],
)
def test_a_damaged_plan(saved, edit, message):
    file = saved / "plan.json"
    file.write_text(json.dumps(edit(json.loads(file.read_text()))))
    with pytest.raises(sec.SecateursError, match=message):
        sec.load(saved, ResidualNet())


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 30)
    | st.sampled_from([2**31, 10**30, 0.5, float("nan"), "zeros", "__class__", "../x", "head", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("01a.", max_size=2), inner),
    max_leaves=4,
)
PATHS = st.lists(
    st.sampled_from(["layer", "self_attn", "head", "weight", "width", "__class__", "_modules", ""]),
    min_size=1,
    max_size=3,
).map(".".join)


def mutated(node, draw):
    """With one entry, at any depth, replaced, dropped, renamed or added."""
    if not isinstance(node, dict | list) or not node or draw(st.integers(0, 5)) == 5:
        return draw(JSON)
    node = node.copy()
    key = draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    action = draw(st.sampled_from(["change"] * 5 + ["drop", "rename", "add"]))
    if action == "change":
        node[key] = mutated(node[key], draw)
    elif action == "drop":
        del node[key]
    elif isinstance(node, dict):
        node[draw(PATHS)] = node.pop(key) if action == "rename" else node[key]
    else:
        node.append(node[key])
    return node


@pytest.mark.parametrize("released", PLAN_FORMATS, ids=lambda folder: folder.name)
@settings(max_examples=250)
@given(data=st.data())
def test_any_edit_of_a_plan_is_refused_or_gives_the_saved_weights(released, tmp_path, data):
    plan = json.loads((released / "plan.json").read_text())
    part = data.draw(st.sampled_from(["cuts"] * 5 + list(plan)))
    (tmp_path / "plan.json").write_text(json.dumps(plan | {part: mutated(plan[part], data.draw)}))
    shutil.copyfile(released / "model.safetensors", tmp_path / "model.safetensors")
    model = original_of(released)
    before = copy.deepcopy(model)
    with contextlib.suppress(sec.SecateursError):
        assert same_weights(sec.load(tmp_path, model), sec.load(released, model))
    assert same_weights(model, before)
    assert (repr(model), vars(model).get("width")) == (repr(before), vars(before).get("width"))


def test_a_plan_cannot_reach_what_copies_of_the_model_share(saved):
    class Sharing(ResidualNet):
        shared = nn.Sequential(nn.ReLU())

    plan = json.loads((saved / "plan.json").read_text())
    (saved / "plan.json").write_text(
        json.dumps(with_cut(stand_ins={"shared.0": ["zero", 0]})(plan))
    )
    with pytest.raises(sec.SecateursError, match="does not fit"):
        sec.load(saved, Sharing())
    assert isinstance(Sharing.shared[0], nn.ReLU)


def test_a_failed_report_does_not_cost_the_weights(result, tmp_path, monkeypatch):
    monkeypatch.setattr(sec.Report, "save", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="saved without report"):
        result.save(tmp_path)
    assert same_weights(sec.load(tmp_path, ResidualNet()), result.model)


def test_missing_or_truncated_files(saved):
    os.truncate(saved / "model.safetensors", 999)
    for folder in (saved, saved / "elsewhere"):
        with pytest.raises(sec.SecateursError, match="not a whole saved result"):
            sec.load(folder, ResidualNet())


def test_saving_loses_nothing_of_the_users(result, saved, tmp_path):
    (saved / "notes.txt").write_text("mine")
    result.save(saved)
    assert contents(saved).keys() == FILES | {"notes.txt"}
    for path in (tmp_path, saved / "notes.txt"):
        with pytest.raises(sec.SecateursError, match="not a saved result"):
            result.save(path)
    assert (saved / "notes.txt").read_text() == "mine"


def test_a_failed_save_leaves_the_previous_folder(result, saved, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    before = contents(saved)
    monkeypatch.setattr("shutil.copyfile", full)
    with pytest.raises(sec.SecateursError, match="No space left"):
        result.save(saved)
    assert contents(saved) == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("sabotage", "survivor"),
    [
        ("secateurs.Report.save = die", "old"),
        # After the new weights are in place, and before the new plan is.
        (
            "move = Path.replace; "
            "Path.replace = lambda old, new: die() if new.name == 'plan.json' else move(old, new)",
            "new",
        ),
    ],
)
def test_a_killed_save_leaves_one_complete_result(result, saved, sabotage, survivor):
    code = f"""
import os, sys, torch, nets, secateurs
from pathlib import Path
def die(*_): os.kill(os.getpid(), 9)
{sabotage}
torch.manual_seed(0)
secateurs.prune(nets.mlp(4, 8, 2), torch.ones(2, 4)).save(sys.argv[1])
"""
    assert python(code, saved).returncode == -signal.SIGKILL
    torch.manual_seed(0)
    new = sec.prune(mlp(4, 8, 2), torch.ones(2, 4))
    expected, fresh = (result, ResidualNet()) if survivor == "old" else (new, mlp(4, 8, 2))
    assert same_weights(sec.load(saved, fresh), expected.model)
    result.save(saved)
    assert contents(saved).keys() == FILES
    assert list(saved.parent.iterdir()) == [saved]


def test_corrupt_weights_are_refused(saved):
    content = bytearray((file := saved / "model.safetensors").read_bytes())
    content[-50] ^= 1
    file.write_bytes(content)
    with pytest.raises(sec.SecateursError, match=r"model\.safetensors' are corrupt"):
        sec.load(saved, ResidualNet())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.bool, torch.int64])
def test_the_checksum_survives_the_file_for_any_type_and_shape(dtype):
    model = nn.Module()
    for number, shape in enumerate([(), (0, 3), (1, 1), (3, 2)]):
        model.register_buffer(f"tensor{number}", torch.ones(shape, dtype=dtype).t())
    content = weights_file(model)
    assert checksum(safetensors.torch.load(content)).encode() in content
