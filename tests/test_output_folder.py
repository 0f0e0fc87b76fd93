"""Saving into a folder that the user, or another run, also uses."""

import errno
import itertools
import json
import os
import re
import shutil
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import mlp
from typer.testing import CliRunner

import secateurs as sec
from secateurs._cli import app
from secateurs._cli.commands import shrink as command
from secateurs._data.scratch import explaining_full_disk
from secateurs._runtimes.protocol import ExportError
from secateurs._store.file_list import files_in
from secateurs._store.folder import FolderInUseError, current
from secateurs._store.locks import reserved
from secateurs._store.replace import replacing
from secateurs._store.stage_file import read_stage, write_stage

RELEASED = Path(__file__).with_name("released")
CORE = ["model.safetensors", "plan.json"]
EXTRAS = ["model.onnx", "model.onnx.data", "preprocessing.json", "processor/vocab.txt"]
SHRINK = "shrink test_output_folder:network --data data.npy --macs 0.5 --runtime torch -q -o out"


def network():
    return mlp(4, 16, 2)


def write(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"from": text}))


def save(folder, text, names=(), overwrite=True):
    """Save a result whose every file holds `text`, and return the warnings."""
    messages = []
    with replacing(folder, overwrite, messages.append) as staging:
        write(staging, [*CORE, *names], text)
    return messages


def origins(folder):
    return {name: json.loads((folder / name).read_text())["from"] for name in files_in(folder)}


def test_the_folder_and_an_open_file_in_it_stay_the_same(tmp_path):
    save(folder := tmp_path / "out", "old")
    before = folder.stat()
    with (folder / "train.log").open("w", buffering=1) as log:
        log.write("before\n")
        save(folder, "new")
        log.write("after\n")
    assert (folder / "train.log").read_text() == "before\nafter\n"
    assert os.path.samestat(folder.stat(), before)


def test_a_new_volume_takes_a_result_and_its_parent_is_not_written(tmp_path):
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    os.utime(tmp_path, (0, 0))
    with reserved(tmp_path / "volume", overwrite=False):
        save(tmp_path / "volume", "old")
        save(tmp_path / "volume", "new")
    assert origins(tmp_path / "volume") == dict.fromkeys(CORE, "new")
    assert tmp_path.stat().st_mtime == 0


def test_the_files_of_an_earlier_result_do_not_outlive_it(tmp_path):
    save(tmp_path, "old", EXTRAS)
    write(tmp_path, ["processor/notes"], "user")
    assert save(tmp_path, "new") == []
    assert origins(tmp_path) == dict.fromkeys(CORE, "new") | {"processor/notes": "user"}


@pytest.mark.parametrize("name", EXTRAS)
def test_a_users_file_of_the_same_name_stays_and_ours_is_not_lost(tmp_path, name):
    save(tmp_path, "old")
    write(tmp_path, [name], "user")
    for text in ("new", "newer"):
        (message,) = save(tmp_path, text, EXTRAS)
        assert re.search(f"{name.split('/')[0]}' was not written by.*from-secateurs", message)
        found = origins(tmp_path)
        assert found.pop(name) == "user"
        assert found[f"from-secateurs/{name}"] == text
        assert sorted(x.removeprefix("from-secateurs/") for x in found) == sorted(CORE + EXTRAS)
    assert len(save(tmp_path, "last")) == 1
    assert origins(tmp_path) == dict.fromkeys(CORE, "last") | {name: "user"}
    assert not (tmp_path / "from-secateurs").exists()


@pytest.mark.parametrize("edit", [lambda text: text + "Ours.", lambda _: "# Ours", str.upper])
def test_an_edited_readme_is_never_overwritten(tmp_path, edit):
    save(tmp_path, "old", ["README.md"])
    assert save(tmp_path, "new", ["README.md"]) == []
    (readme := tmp_path / "README.md").write_text(edited := edit(readme.read_text()))
    for text in ("newer", "newest"):
        (message,) = save(tmp_path, text, ["README.md"])
        assert re.search("README.md' .* edited.*from-secateurs", message)
        assert readme.read_text() == edited
        assert text in (tmp_path / "from-secateurs/README.md").read_text()


def test_an_edited_readme_from_a_release_is_never_overwritten(tmp_path):
    shutil.copytree(RELEASED / "0.2.0/onnxruntime", tmp_path, dirs_exist_ok=True)
    (readme := tmp_path / "README.md").write_text(edited := readme.read_text() + "Ours.\n")
    assert len(save(tmp_path, "new", ["README.md", "model.onnx"])) == 1
    assert readme.read_text() == edited
    assert "new" in (tmp_path / "model.onnx").read_text()


def test_a_folder_without_the_list_loses_nothing_but_its_plan_and_weights(tmp_path):
    shutil.copytree(RELEASED / "format-1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "example.json").unlink()
    write(tmp_path, unknown := ["report.json", "model.onnx", "notes"], "old")
    assert len(save(tmp_path, "new", ["report.json"])) == 2
    found = origins(tmp_path)
    assert [found[name] for name in unknown] == ["old"] * 3
    assert found["plan.json"] == found["from-secateurs/report.json"] == "new"


def test_a_save_that_a_release_left_between_its_two_renames(tmp_path):
    write(tmp_path / ".out.previous", [*CORE, "notes"], "old")
    assert origins(current(tmp_path / "out"))["plan.json"] == "old"
    save(tmp_path / "out", "new")
    assert origins(tmp_path) == {f"out/{name}": "new" for name in CORE} | {"out/notes": "old"}


def test_the_list_cannot_name_a_file_outside_the_folder(tmp_path):
    save(folder := tmp_path / "out", "old")
    write(tmp_path, ["outside"], "user")
    (folder / "link").symlink_to(tmp_path)
    names = ["../outside", str(tmp_path / "outside"), "link/outside", 7, ""]
    (folder / "plan.json").write_text(json.dumps({"files": names}))
    save(folder, "new")
    assert (tmp_path / "outside").exists()


@pytest.mark.parametrize("has_links", [True, False])
def test_a_save_that_stops_at_any_step_leaves_one_complete_result(tmp_path, monkeypatch, has_links):
    """The folder is copied before every change to it, which shows what a kill there would leave."""
    save(folder := tmp_path / "out", "old", EXTRAS)
    write(folder, ["notes"], "user")
    numbers = itertools.count()

    def copying_first(change):
        def changed(*args, **kwargs):
            shutil.copytree(folder, tmp_path / f"killed-{next(numbers)}")
            return change(*args, **kwargs)

        return changed

    def no_links(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        if not has_links:
            patch.setattr(Path, "hardlink_to", no_links)
        save(folder, "new", ["report.json"])
    seen = set()
    for killed in tmp_path.glob("killed-*"):
        listed = (plan := json.loads((current(killed) / "plan.json").read_text()))["files"]
        assert {json.loads((current(killed) / x).read_text())["from"] for x in listed} == {
            plan["from"]
        }
        seen.add(plan["from"])
        assert save(killed, "next") == []
        assert origins(killed) == dict.fromkeys(CORE, "next") | {"notes": "user"}
    assert seen == {"old", "new"}


@pytest.mark.parametrize("exists", [False, True])
def test_only_one_of_several_saves_that_may_not_overwrite_succeeds(tmp_path, exists):
    folder = tmp_path if exists else tmp_path / "out"

    def winner(text):
        with suppress(FolderInUseError):
            save(folder, text, EXTRAS, overwrite=False)
            return text

    with ThreadPoolExecutor(4) as pool:
        (text,) = filter(None, pool.map(winner, "abcd"))
    assert origins(folder) == dict.fromkeys(CORE + EXTRAS, text)


@pytest.fixture
def run(tmp_path, monkeypatch, quick_timing):
    monkeypatch.chdir(tmp_path)
    np.save("data.npy", torch.randn(60, 4).numpy())
    # An export takes seconds, and these tests do not look at it.
    monkeypatch.setattr("secateurs._runtimes.onnxruntime.artifact.export", no_export)
    return lambda line: CliRunner().invoke(app, line.split())


def no_export(*_, **__):
    raise ExportError("Skipped.")


def during_the_work(monkeypatch, action):
    work = command.run_shrink

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(command, "run_shrink", work)
        action()
        return work(*args, **kwargs)

    monkeypatch.setattr(command, "run_shrink", interrupted)


def test_a_second_run_is_refused_before_its_work(run, monkeypatch):
    monkeypatch.setattr(
        command.searching, "open_module", lambda *_: pytest.fail("it began to work")
    )
    with reserved(Path("out"), overwrite=False):
        outcome = run(SHRINK)
    assert outcome.exit_code == 1
    assert "Another run is making a result for 'out'" in outcome.stderr
    assert [each.name for each in Path().iterdir()] == ["data.npy"]


def test_a_run_whose_folder_is_taken_meanwhile_keeps_its_result(run, monkeypatch):
    during_the_work(monkeypatch, lambda: save(Path("out"), "other"))
    outcome = run(SHRINK)
    assert outcome.exit_code == 1
    assert origins(Path("out")) == dict.fromkeys(CORE, "other")
    elsewhere = re.search("result is in '(.*)'", outcome.stderr)[1]
    assert run(f"{SHRINK} --force").exit_code == 0
    assert sec.load(elsewhere, network())[0].out_features < 16


def test_the_stages_go_inside_a_folder_whose_parent_is_read_only(run, monkeypatch, tmp_path):
    Path("out").mkdir()
    monkeypatch.setattr("os.access", lambda path, *_, **__: Path(path) != tmp_path)
    during_the_work(monkeypatch, lambda: os.utime(tmp_path, (0, 0)))
    assert run(SHRINK).exit_code == 0
    assert tmp_path.stat().st_mtime == 0
    assert not list(Path("out").glob(".*"))


@contextmanager
def files_of_at_most(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_save_without_room_keeps_the_earlier_result(tmp_path):
    result = sec.prune(network(), torch.randn(20, 4))
    result.save(tmp_path)
    before = {name: (tmp_path / name).read_bytes() for name in files_in(tmp_path)}
    for file in ("model.safetensors", "model.onnx"):
        with pytest.raises(sec.SecateursError), files_of_at_most(len(before[file]) - 100):
            result.save(tmp_path)
        assert {name: (tmp_path / name).read_bytes() for name in files_in(tmp_path)} == before


def test_a_failed_checkpoint_is_not_hidden_by_an_older_one(tmp_path):
    write_stage(file := tmp_path / "training.stage", {"step": 1})
    with pytest.warns(UserWarning, match="older checkpoint"), files_of_at_most(10**6):
        write_stage(file, {"step": 2, "weights": torch.zeros(10**6)})
    assert read_stage(file) == {"step": 1}
    assert list(tmp_path.iterdir()) == [file]


def test_a_checkpoint_that_was_read_does_not_depend_on_its_file(tmp_path):
    write_stage(file := tmp_path / "training.stage", {"weights": torch.ones(1000)})
    weights = read_stage(file)["weights"]
    with file.open("r+b") as stream:  # a memory-mapped tensor would see this
        stream.write(bytes(file.stat().st_size))
    assert weights.sum() == 1000
    with warnings.catch_warnings(action="error"):
        write_stage(file, {"step": 2})


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x, _: sec.shrink(model, x, macs=0.5, progress=False),
        lambda model, x, _: sec.measure([model], x),
        lambda model, x, folder: sec.prune(model, x).save(folder),
    ],
    ids=["shrink", "measure", "save"],
)
def test_a_full_temporary_folder_is_named(call, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("torch.onnx.export", full)
    monkeypatch.setattr("torch.export.export", full)
    message = f"No space left.*'{re.escape(tempfile.gettempdir())}'.*TMPDIR"
    with pytest.raises(sec.SecateursError, match=message):
        call(network(), torch.randn(20, 4), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_error_without_a_number_is_blamed_on_the_disk_only_if_that_is_full(monkeypatch):
    with pytest.raises(OSError, match="written"), explaining_full_disk():
        raise OSError("4096 requested and 0 written")
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    with pytest.raises(sec.SecateursError, match="TMPDIR"), explaining_full_disk():
        raise OSError("4096 requested and 0 written")
