"""`explore`, its `Frontier`, and `secateurs explore`."""

import gc
import json
import re
import shutil
from itertools import permutations
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from machines import Machine
from nets import ON_TORCH, mlp, same_weights
from test_output_folder import RELEASED, files_of_at_most
from typer.testing import CliRunner

import secateurs as sec
from secateurs._api import exploring
from secateurs._api.frontier import _allowing_for_luck, _judged_by
from secateurs._cli import app
from secateurs._methods.traced_space import TracedSpace
from secateurs._report.figures import Figures
from secateurs._store.result import Result


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(exploring, "_MOST_RESULTS", 4)
    return Machine(monkeypatch)


def job():
    torch.manual_seed(0)
    return mlp(12, 96, 96, 3), torch.randn(400, 12)


@pytest.fixture(scope="module")
def frontier():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exploring, "_MOST_RESULTS", 5)
        Machine(patch)
        return sec.explore(*job(), metric="output_error", progress=False)


def merits(result):
    report = result.report.to_dict()
    return report["speedup"], -report["candidate"]["size_mb"], -report["drop"]


def test_int8_comes_first_and_no_result_beats_another(frontier):
    reports = [each.report.to_dict() for each in frontier.results]
    assert len(reports) >= 4
    assert reports[0]["compression"]["methods"] == ["int8"]
    assert [*map(merits, frontier.results)] == sorted(map(merits, frontier.results))
    for first, second in permutations(map(merits, frontier.results), 2):
        assert any(a < b for a, b in zip(first, second, strict=True))
    assert len({(each["examples"], each["evaluated_on"]) for each in reports}) == 1
    assert all(len(each["drop_interval"]) == 2 for each in reports)
    assert len(repr(frontier).partition("\n\n")[0].splitlines()) == len(reports) + 3


def test_results_lie_on_disk_until_their_model_is_read(machine):
    def models():
        machine.timed.clear()
        gc.collect()
        return sum(type(each) is torch.nn.Sequential for each in gc.get_objects())

    model, x = job()
    before = models()
    results = sec.explore(model, x, target=ON_TORCH, progress=False).results
    assert models() == before + 1  # our copy of the original
    assert results[-1].model is results[-1].model
    assert models() == before + 2
    assert all(isinstance(each, Result) for each in results)


def test_pick_takes_the_least_drop_or_under_max_drop_alone_the_fastest(frontier):
    second, third = frontier.results[-3:-1]
    picked = frontier.pick(speedup=merits(second)[0])
    assert picked == second
    assert picked.report.to_dict()["budget_met"]
    assert "was picked among" in str(picked.report)
    assert frontier.pick(max_drop=third.report.to_dict()["drop_interval"][1]) == third
    # A drop that is only just within the limit has probably been lucky.
    assert frontier.pick(max_drop=third.report.to_dict()["drop"]) == second
    with pytest.raises(sec.BudgetError, match="speedup=1000 was asked") as caught:
        frontier.pick(speedup=1000)
    assert caught.value.best == frontier.results[-1]
    assert not caught.value.best.report.to_dict()["budget_met"]
    with pytest.raises(sec.SecateursError, match="no budget"):
        frontier.pick()


def test_pick_judges_by_the_limit_that_it_is_given(frontier, tmp_path):
    loose = frontier.pick(max_drop=2)
    assert loose.report.to_dict()["drop"] > 0.02  # so the usual limit of 0.01 fails it
    loose.save(tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["verdict"], saved["max_drop"], str(loose.report)[:4]) == ("pass", 2, "PASS")
    with pytest.raises(sec.BudgetError) as caught:
        frontier.pick(max_drop=1e-6)
    report = caught.value.best.report
    assert (report.to_dict()["max_drop"], str(report)[:4]) == (1e-6, "FAIL")


@pytest.mark.parametrize(
    ("harm", "verdict"),
    [
        ({}, "pass"),
        ({"original_at_chance": True}, "undecided"),
        ({"best_verdict": "undecided"}, "undecided"),
        ({"best_verdict": "fail"}, "fail"),
        ({"destroyed_outputs": ("the main output",)}, "fail"),
    ],
)
def test_no_limit_excuses_harm_that_the_metric_misses(harm, verdict):
    figures = Figures(verdict="fail", max_drop=0.01, drop=0.05, drop_bounds=(0.04, 0.06), **harm)
    assert _judged_by(figures, 0.5).verdict == verdict


def test_the_luckiest_of_equal_results_is_on_average_counted_at_its_true_drop():
    luckiest = np.random.default_rng(0).normal(0.02, 0.005, (2000, 8)).min(1)
    counted = [
        _allowing_for_luck(Figures(drop=x, drop_interval=(x - 0.0098, x + 0.0098)), 8)
        for x in luckiest
    ]
    assert luckiest.mean() < 0.014
    assert np.mean(counted) == pytest.approx(0.02, abs=4e-4)


def test_each_saved_point_is_an_ordinary_result(frontier, tmp_path):
    model, folder = job()[0], tmp_path / "frontier"
    frontier.save(folder)
    (folder / "notes.txt").write_text("mine")
    frontier.save(folder)
    page = (folder / "frontier.html").read_text()
    links = re.findall(r'href="(.*?)/report.html"', page)
    assert sorted(links) == sorted(each.name for each in folder.iterdir() if each.is_dir())
    assert (folder / "notes.txt").read_text() == "mine"
    assert page.count("<svg") == frontier._repr_html_().count("&lt;svg") == 2
    assert not re.search(r"<script|src=|href=\"http", page)
    for link, result in zip(links, frontier.results, strict=True):
        assert same_weights(sec.load(folder / link, model), result.model)
    frontier.pick(speedup=2).save(tmp_path / "picked")
    files = (each / "model.onnx" for each in (tmp_path / "picked", folder / links[0]))
    assert len({each.read_bytes() for each in files}) == 1
    with pytest.raises(sec.SecateursError, match="not a saved frontier"):
        frontier.save(tmp_path / "picked")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_an_earlier_frontier_stays_until_the_new_one_is_whole(frontier, tmp_path):
    shutil.copytree(RELEASED / "0.2.0/frontier", tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    with pytest.raises(sec.SecateursError, match="could not be saved"), files_of_at_most(8000):
        frontier.save(tmp_path)
    assert contents(tmp_path) == before

    frontier.save(tmp_path)
    names = json.loads((tmp_path / "frontier.json").read_text())["points"]
    assert sorted(x.parent.name for x in tmp_path.glob("*/model.onnx")) == sorted(names)
    (readme := tmp_path / names[0] / "README.md").write_text("# Ours\n")
    with pytest.warns(match="edited"):
        frontier.save(tmp_path)
    assert readme.read_text() == "# Ours\n"
    assert json.loads((tmp_path / "frontier.json").read_text())["points"] == names


def test_damaged_points_are_made_again(tmp_path):
    def explore():
        return sec.explore(*job(), metric="output_error", workdir=tmp_path, progress=False)

    first = explore()
    (folder,) = tmp_path.glob("frontier-*")
    points = json.loads((folder / "frontier.json").read_text())["points"]
    names = ["model.onnx", "report.json", "plan.json", "model.safetensors"]
    files = [folder / point / name for point, name in zip(points, names, strict=True)]
    files[0].write_bytes(files[0].read_bytes()[:-1])
    files[1].write_bytes(b"")
    files[2].write_bytes(files[2].read_bytes()[:50])
    files[3].unlink()
    for save in (first.save, first.results[0].save):
        with pytest.raises(sec.SecateursError, match=r"model\.onnx' is missing or damaged"):
            save(tmp_path / "copy")
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)

    second = explore()
    assert len(second.results) == len([*folder.glob("*/model.onnx")]) == 4
    assert second.results[0].report.to_dict()["compression"]["methods"] == ["int8"]
    second.save(tmp_path / "copy")
    for point in (tmp_path / "copy").glob("*MB*"):
        sec.load(point, job()[0])
        onnxruntime.InferenceSession(point / "model.onnx")


def test_a_model_that_has_been_cut_can_be_explored(monkeypatch, tmp_path):
    monkeypatch.setattr(exploring, "_MOST_RESULTS", 1)
    model, x = job()
    cut = sec.prune(model, x[:2]).model
    (result,) = sec.explore(cut, x, target=ON_TORCH, progress=False).results
    result.save(tmp_path)
    assert same_weights(sec.load(tmp_path, model), result.model)


def stop_at(monkeypatch, cuts):
    """Press Ctrl-C at a later cut, and list the cuts that are evaluated."""
    finish, keys = TracedSpace.finish, []

    def stopping(self, config):
        keys.extend([frozenset(config.items())] * bool(config))
        if len(keys) == cuts and config:
            raise KeyboardInterrupt
        return finish(self, config)

    monkeypatch.setattr(TracedSpace, "finish", stopping)
    return keys


def test_ctrl_c_returns_the_finished_results_and_the_same_call_goes_on(monkeypatch, tmp_path):
    keys, options = stop_at(monkeypatch, 3), {"target": ON_TORCH, "progress": False}
    with pytest.warns(match="stopped"):
        assert len(sec.explore(*job(), workdir=tmp_path, **options).results) == 2
    sec.explore(*job(), workdir=tmp_path, **options)
    assert (len(keys), len(set(keys)), keys[2]) == (5, 4, keys[3])


def test_the_command_keeps_its_points_when_stopped_and_goes_on(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code = "from nets import mlp\nimport torch\ndef build():\n    torch.manual_seed(0)\n"
    (tmp_path / "net.py").write_text(code + "    return mlp(12, 96, 96, 3)\n")
    np.save("x.npy", job()[1].numpy())
    command = ["explore", "net.py:build", "--data", "x.npy", "--runtime", "torch", "-o", "out"]
    keys = stop_at(monkeypatch, 2)
    stopped = CliRunner().invoke(app, command)
    assert (stopped.exit_code, "goes on" in stopped.stderr) == (130, True)
    assert (tmp_path / "out/frontier.html").is_file()
    finished = CliRunner().invoke(app, [*command, "--json"])
    assert (finished.exit_code, len(keys), len(set(keys))) == (0, 5, 4)
    assert all(Path("out", x, "model.safetensors").is_file() for x in json.loads(finished.stdout))
    assert not (tmp_path / "out.work").exists()
    for flags, message in [
        (["--seed", "1"], "another model, data or options"),
        (["--speedup", "2"], "takes no budget"),
        (["--minutes", "0"], "--minutes must be a time above 0"),
    ]:
        refused = CliRunner().invoke(app, [*command, *flags])
        assert (refused.exit_code, message in refused.stderr) == (1, True)


def test_bad_input():
    with pytest.raises(sec.SecateursError, match=r"takes no budget.*speedup=2.*pick"):
        sec.explore(*job(), speedup=2)
    with pytest.raises(sec.SecateursError, match="minutes must be a time above 0"):
        sec.explore(*job(), minutes=0)
    with pytest.raises(TypeError, match="minuets"):
        sec.explore(*job(), minuets=1)
