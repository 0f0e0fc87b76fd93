"""Stages that outlive their process, and the check of memory."""

import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import Net, mlp

import secateurs as sec
from secateurs._api import memory
from secateurs._api.analysed import analyse_inputs
from secateurs._data.batches import Batch, rebatched
from secateurs._data.calls import Call
from secateurs._data.heap import without_collection
from secateurs._data.isolation import freeing_copies, isolated
from secateurs._data.spool import Spool
from secateurs._methods.repair import calibration_of
from secateurs._runtimes.onnxruntime.runtime import OnnxRuntime
from secateurs._runtimes.workload import Workload
from secateurs._store.workdir import open_workdir


def opened(folder, *, seed=0, gain=1, rows=4, forward=None, **settings):
    torch.manual_seed(seed)
    model = Net(lambda self, x: gain * self.net(x), net=mlp(4, 8, 2))
    batches = [Batch(Call((torch.ones(n, 4),), {}, forward), None) for n in (3, rows)]
    usual = {"protected": {"a", "b", "c"}, "metric": lambda model, data: 1, "macs": 0.5}
    return open_workdir(folder, model, batches, usual | settings)


def remembered(workdir, value):
    return workdir.remember("stage", lambda: value, lambda v: {"v": v}, lambda d: d["v"])


def test_a_stage_is_computed_once_and_leaves_the_generator_as_it_did(tmp_path):
    def run(compute):
        value = opened(tmp_path).remember("stage", compute, dict, dict)
        return value, torch.rand(3)

    first = run(lambda: {"a": [torch.rand(5), (np.float32(2), None)]})
    torch.testing.assert_close(run(lambda: pytest.fail("computed again"))[1], first[1])
    again = run(dict)[0]
    assert torch.equal(again["a"][0], first[0]["a"][0])
    assert again["a"][1] == (2, None)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"gain": 2},
        {"rows": 5},
        {"forward": lambda model, x: model(x)[:, :1]},
        {"macs": 0.4},
        {"metric": lambda model, data: 2},
        {"target": sec.Target(inputs=torch.zeros(1, 4))},
    ],
    ids=lambda change: next(iter(change)),
)
def test_changed_inputs_reuse_nothing(tmp_path, change):
    remembered(opened(tmp_path), "old")
    assert remembered(opened(tmp_path, **change), "new") == "new"
    assert remembered(opened(tmp_path), "new") == "old"


def test_another_process_finds_the_stage(tmp_path):
    code = "import sys, test_long_jobs as t; t.remembered(t.opened(sys.argv[1]), 'theirs')"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    command = [sys.executable, "-c", code, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
    assert remembered(opened(tmp_path), "ours") == "theirs"


@pytest.mark.parametrize(
    "tear", [lambda b: b[: len(b) // 2], lambda b: b.replace(b"\7\7", b"\0\0")]
)
def test_a_torn_stage_is_computed_again(tmp_path, tear):
    remembered(opened(tmp_path), torch.full((99,), 7, dtype=torch.uint8))
    (file,) = tmp_path.iterdir()
    file.write_bytes(tear(file.read_bytes()))
    assert remembered(opened(tmp_path), "again") == "again"
    assert remembered(opened(tmp_path), "a third time") == "again"


@pytest.mark.filterwarnings("error")
def test_runs_share_a_workdir(tmp_path):
    workdir, value = opened(tmp_path), torch.arange(1e6)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(v, value) for v in pool.map(remembered, [workdir] * 8, [value] * 8))
    assert len(list(tmp_path.iterdir())) == 1


def test_a_full_disk_costs_a_warning_and_leaves_no_file(tmp_path):
    resource = pytest.importorskip("resource")
    workdir, limits = opened(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.warns(UserWarning, match="could not be kept.*too large"):
            assert len(remembered(workdir, torch.zeros(1_000_000))) == 1_000_000
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_workdir_that_cannot_be_written_and_none(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(sec.SecateursError, match="cannot be written"):
        opened(tmp_path / "file/work")
    assert [remembered(opened(None), value) for value in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    ("own", "group", "limit", "used"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("3:cpu:/\n2:memory:/job", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_job_that_exceeds_its_container_is_refused(
    tmp_path, monkeypatch, own, group, limit, used
):
    (tmp_path / group).mkdir()
    (tmp_path / "own").write_text(own)
    (tmp_path / group / limit).write_text("1020000000\n")
    (tmp_path / group / "memory.stat").write_text(f"file 5\n{used} 1000000000\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    narrow, wide = (analyse_inputs(mlp(4, n, 2), torch.ones(2, 4), None, None) for n in (8, 2000))
    memory.require_memory(narrow, 32)
    with pytest.raises(sec.SecateursError, match=r"layers' statistics.* 0\.02 GB are free"):
        memory.require_memory(wide, 32)
    monkeypatch.setenv("SECATEURS_MEMORY_GB", "1")
    memory.require_memory(wide, 32)


@pytest.mark.parametrize(("width", "is_freed"), [(3000, True), (30, False)])
def test_copies_of_a_large_model_do_not_wait_for_the_collector(width, is_freed):
    with without_collection():
        cycle = torch.nn.Identity()
        cycle.itself, watched = [cycle], weakref.ref(cycle)
        del cycle
        assert watched() is not None
        with freeing_copies(torch.nn.Linear(width, width)):
            assert (watched() is None) == is_freed


def test_the_quantizer_holds_no_copy_of_a_table():
    model = torch.nn.Sequential(torch.nn.Embedding(9000, 120), torch.nn.Linear(120, 64))
    runtime, call = OnnxRuntime(sec.Target()), Call((torch.randint(9000, (2, 6)),), {})
    with isolated():
        quantizer = runtime.quantizer(runtime.build(model, Workload([call])), [call], {})
    (table,) = (each.weight for each in quantizer.layers if each.weight.is_large_lookup)
    assert table.values.data_ptr() == model[0].weight.data_ptr()


def test_batches_of_long_inputs_are_halved_and_lose_no_example():
    short, long = torch.randn(40, 5), torch.randn(40, 50)
    pieces = [Batch(Call((each,), {}), None) for each in (short, long)]
    found = [each.call.args[0] for each in rebatched(pieces, 32, most_values=500)]
    assert sorted(each.shape for each in found) == [(8, 5), *[(8, 50)] * 5, (32, 5)]
    assert torch.equal(torch.cat([each for each in found if each.shape[1] == 50]), long)


def test_validation_does_not_join_the_halved_batches_again():
    batches = Spool.of(rebatched([Batch(Call((torch.randn(256, 50),), {}), None)], 32, 500))
    assert [each.size for each in calibration_of(batches, True, 32).validation] == [8] * 4
