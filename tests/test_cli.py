"""The commands, as a user types them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from nets import ResidualNet, same_weights
from safetensors.torch import save_file
from users import run, text_model

import secateurs as sec
from secateurs._errors import can_pass, command_line_flags, option
from secateurs._inputs.models import open_models
from secateurs._inputs.options import ReadOptions

MODEL = "nets:ResidualNet --weights best.safetensors"
SHRINK = f"shrink {MODEL} --data data.npz --max-examples 64 --runtime torch"


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch, trained, quick_timing):
    monkeypatch.chdir(tmp_path)
    save_file(trained[0].state_dict(), "best.safetensors")
    np.savez("data.npz", images=trained[1], labels=trained[2])


def exported(model, file):
    axes = {"image": {0: "batch"}}
    example = (torch.zeros(1, 3, 6, 6),)
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(
            model, example, file, input_names=["image"], dynamic_axes=axes, dynamo=False
        )


def test_help_has_examples_and_waits_for_no_library():
    code = """
import sys
from secateurs._cli import app
for command in ([], ["inspect"], ["shrink"], ["audit"], ["measure"]):
    app([*command, "--help"], standalone_mode=False)
sys.exit(bool({"torch", "numpy", "onnx"} & set(sys.modules)))
"""
    outcome = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (outcome.returncode, outcome.stdout.count("Examples:")) == (0, 5)


def test_inspect(tmp_path):
    figures = json.loads(run(f"inspect {MODEL} --data data.npz --json").stdout)
    assert figures["params"] == sum(each.numel() for each in ResidualNet().parameters())
    assert [group["channels"] for group in figures["groups"]] == [24, 24, 24]
    assert "blocks.0.first.0" in run("inspect nets:ResidualNet --input-shape 3,6,6").stdout
    assert "input_ids=int64[1, 32]" in run(f"inspect {text_model(tmp_path / 'bert')}").stdout


def test_shrink_trains_by_the_named_recipes_criterion_and_schedule():
    flags = "--steps 4 --recipes low_churn,centralization --criterion l1 --schedule fade"
    report = json.loads(run(f"{SHRINK} --macs 0.5 {flags} -o small --json").stdout)
    wanted = {"steps": 4, "recipes": ["low_churn", "centralization"], "schedule": "fade"}
    assert wanted.items() <= report["training"].items()
    assert report["criterion"] == "l1"


def test_augment_changes_what_training_sees():
    for folder, flag in {"plain": "", "varied": "--augment auto"}.items():
        images = np.random.default_rng(0).normal(size=(48, 3, 16, 16)).astype(np.float32)
        np.savez("data.npz", images=images)
        assert (
            run(f"{SHRINK} --macs 0.5 --methods prune --steps 30 {flag} -o {folder}").exit_code == 0
        )
    assert not same_weights(*(sec.load(each, ResidualNet()) for each in ("plain", "varied")))


def test_shrink_saves_once_and_again_only_by_force():
    outcome = run(f"{SHRINK} --macs 0.5 -o small --json")
    assert outcome.exit_code == 0
    assert "labels from 'labels'" in outcome.stderr
    report, plan = json.loads(outcome.stdout), json.loads(Path("small/plan.json").read_text())
    assert report == json.loads(Path("small/report.json").read_text())
    assert report["candidate"]["accuracy"] > 0.8
    assert not Path("small.work").exists()

    refused = run(f"{SHRINK} --macs 0.5 -o small")
    assert (refused.exit_code, "--force" in refused.stderr) == (1, True)
    again = run(f"{SHRINK} --macs 0.5 -o small --force --quiet")
    assert (again.exit_code, again.stderr) == (0, "")
    timed = {"sizes": ANY, "readmes": ANY}  # All else is the same from the same seed.
    assert json.loads(Path("small/plan.json").read_text()) == plan | timed
    assert "[1, 3, 6, 6]" in run(f"measure {MODEL} small --runtime torch --data data.npz").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o small --methods prune", "needs a budget"),
        ("--macs 2 -o small", "--macs must be"),
        ("--macs 0.5 -o small --protect heed", "--protect heed matches no module"),
        ("--macs 0.5 -o small --uniform", "--uniform makes a cut"),
        ("--macs 0.5 -o small --eval-data eval_data", "no file or folder 'eval_data'"),
        ("--macs 0.5 -o mine --force", "not a saved result"),
        ("--macs 0.5 -o data.npz/small", "cannot be written"),
        ("--macs 0.5 -o small --workdir small/work", "outside the output"),
        ("--macs 0.5 -o small --methods magic", "methods takes"),
        ("--macs 0.5 -o small --eval-data late.npy", "'late.npy', index 99 has NaN"),
    ],
)
def test_shrink_refuses_before_the_long_work(monkeypatch, options, message):
    Path("mine").mkdir()
    Path("mine/thesis.txt").write_text("years of work")
    np.save("late.npy", np.concatenate([np.zeros((99, 3, 6, 6)), np.full((1, 3, 6, 6), np.nan)]))
    before = set(Path().rglob("*"))
    outcome = run(f"{SHRINK} {options}")
    assert (outcome.exit_code, outcome.stdout) == (1, "")
    assert message in outcome.stderr
    assert "Collecting" not in outcome.stderr
    assert set(Path().rglob("*")) == before


def test_messages_name_options_as_the_caller_spells_them():
    def spellings():
        return [option("eval_data"), option("methods", ("a", "b")), option("runtime", "torch")]

    with command_line_flags({"eval_data": "--eval-data", "methods": "--methods"}):
        assert spellings() == ["--eval-data", "--methods a,b", "runtime='torch'"]
        assert (can_pass("methods"), can_pass("runtime")) == (True, False)
    assert spellings() == ["eval_data=", "methods=('a', 'b')", "runtime='torch'"]
    assert can_pass("runtime")


def test_a_saved_result_knows_the_order_of_its_columns():
    Path("table.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))\n"
    )
    x = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)) * 5
    y = open_models(["table.py:build"], ReadOptions()).first(x).argmax(1)
    for name, order, header in ("a.csv", [0, 1], "p,q,label"), ("b.csv", [1, 0], "q,p,label"):
        np.savetxt(name, np.c_[x[:, order], y], delimiter=",", comments="", header=header)
    flags = "--data a.csv --eval-data b.csv --macs 0.5 --runtime torch -o small --json"
    for command in f"shrink {{}} {flags}", "audit {} small --data b.csv --json":
        report = json.loads(run(command.format("table.py:build")).stdout)
        assert report["original"]["accuracy"] == 1


def test_a_budget_out_of_reach_keeps_the_closest_result_apart():
    outcome = run(f"{SHRINK} --params 0.00001 -o small")
    assert outcome.exit_code == 5
    assert not Path("small").exists()
    assert sec.load("small.work/closest", ResidualNet()).head.in_features < 24


def test_audit_and_measure_take_files_of_any_tool(trained):
    exported(trained[0], "original.onnx")
    exported(ResidualNet().eval(), "untrained.onnx")
    np.savez("few.npz", images=trained[1][:9], labels=trained[2][:9], site=["a", "b", "c"] * 3)
    for arguments, code, verdict in [
        (f"{MODEL} original.onnx --data data.npz", 0, "pass"),
        ("original.onnx untrained.onnx --data data.npz -o pages/report.html", 3, "fail"),
        ("original.onnx untrained.onnx --data few.npz --max-drop 0.8", 4, "undecided"),
    ]:
        outcome = run(f"audit {arguments} --json")
        assert (outcome.exit_code, json.loads(outcome.stdout)["verdict"]) == (code, verdict)
    assert Path("pages/report.html").is_file()

    timings = json.loads(run("measure original.onnx untrained.onnx --batch-size 4 --json").stdout)
    assert [each["model"] for each in timings] == ["original.onnx", "untrained.onnx"]
    assert (timings[0]["speedup"], timings[0]["inputs"]) == (1, "(float32[4, 3, 6, 6])")
    os.truncate("untrained.onnx", 999)
    assert "not a whole ONNX file" in run("measure original.onnx untrained.onnx").stderr


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_run_that_is_killed_resumes_and_gives_the_same_result():
    def stopped(at, by):
        # A test run in the background would pass on that Ctrl-C is ignored.
        code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        code += "from secateurs._cli import app; app()"
        command = [
            sys.executable,
            "-c",
            code,
            *f"{SHRINK} --macs 0.5 --methods prune -o small".split(),
        ]
        paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        environment = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(Path.cwd())}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as child:
            assert any(at in line for line in child.stderr)
            child.send_signal(by)
            assert "Traceback" not in child.stderr.read()
        assert not Path("small").exists()
        return child.returncode

    assert stopped("Refitting", signal.SIGKILL) == -signal.SIGKILL
    assert stopped("Measuring the result", signal.SIGINT) == 130
    resumed = run(f"{SHRINK} --macs 0.5 --methods prune -o small")
    assert "Resuming" in resumed.stderr
    assert "Refitting" not in resumed.stderr
    assert not Path("small.work").exists()
    run(f"{SHRINK} --macs 0.5 --methods prune -o whole")
    assert same_weights(sec.load("small", ResidualNet()), sec.load("whole", ResidualNet()))


@pytest.mark.parametrize("slip", ["--speedup 0.5", "--runtime tensorflow", "--eval-data lost.npz"])
def test_a_slip_in_the_flags_is_refused_before_torch_is_imported(slip):
    arguments = f"shrink {MODEL} --data data.npz -o small {slip}".split()
    code = f"""import sys
from secateurs._cli import app
try:
    app({arguments})
finally:
    print("torch" in sys.modules)"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "False\n")
    assert slip.split()[1] in ended.stderr
