"""Shrinking trained models, and checking the saved folder without the library's help."""

import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import secateurs as sec
from benchmarks.tasks import TASKS, Task, shared_folder

ROWS = {
    f"{task} {name}={value}": (task, {name: value})
    for task, name, value in [
        ("ResNet-56", "macs", 0.5),
        ("ResNet-56", "macs", 0.33),
        ("ResNet-56", "speedup", 1.5),
        ("ResNet-18", "speedup", 1.3),
        ("DistilBERT", "speedup", 3),
    ]
}


def names() -> list[str]:
    if shared_folder() is None:
        print("Skipping the budgets: SECATEURS_SHARED must name the folder with data/ and cases/.")
        return []
    return list(ROWS)


def run(name: str) -> dict:
    task_name, budget = ROWS[name]
    task = TASKS[task_name]()
    # One batch that chose nothing keeps the report's own evaluation out of the time.
    options = {"eval_data": [task.test[0][0]], "target": sec.Target(inputs=task.timed)}
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        result = sec.shrink(task.model, task.calibration, **budget, **options)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    report = result.report.to_dict()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        result.save(folder / "small")
        torch.onnx.export(task.model, kwargs=task.timed, f=folder / "original.onnx", verbose=False)
        with torch.no_grad():
            torch.save((task.timed, _logits(result.model(**task.timed))), folder / "example.pt")
        command = [sys.executable, "-m", "benchmarks.budgets", task_name, scratch]
        subprocess.run(command, check=True)
        again = json.loads((folder / "again.json").read_text())
    return again | {
        "seconds": seconds,
        "pass_seconds": _pass_seconds(task),
        "peak_gb": peak / 1e9,
        "macs": report["candidate"]["macs"] / report["original"]["macs"],
        "reported_speedup": report["speedup"],
    }


def _logits(output) -> torch.Tensor:
    return getattr(output, "logits", output)


def _pass_seconds(task: Task) -> float:
    """Of one forward pass over the calibration data, from every fourth batch."""
    start = time.perf_counter()
    with torch.no_grad():
        for batch in task.calibration[1::4]:
            task.model(**batch)
    return (time.perf_counter() - start) * len(task.calibration) / len(task.calibration[1::4])


def _check_again(task: Task, folder: Path) -> dict:
    """In a process of its own, as a user of the folder would."""
    inputs, expected = torch.load(folder / "example.pt", weights_only=True)
    files = folder / "original.onnx", folder / "small/model.onnx"
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    speedup = float(np.median([_speedup(*map(_session, files), feed) for _ in range(5)]))
    small = _session(files[1])
    with torch.no_grad():
        reloaded = _logits(sec.load(folder / "small", task.model)(**inputs))
        before = [_logits(task.model(**batch)).argmax(1) == labels for batch, labels in task.test]
    after = [
        small.run(None, {k: v.numpy() for k, v in batch.items()})[0].argmax(1) == labels.numpy()
        for batch, labels in task.test
    ]
    return {
        "original": torch.cat(before).double().mean().item(),
        "result": np.concatenate(after).mean(),
        "speedup": speedup,
        "reloads_identically": torch.equal(reloaded, expected),
    }


def _session(file: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(file, options)


def _speedup(original, small, feed: dict) -> float:
    def seconds(session) -> float:
        session.run(None, feed)
        start = time.perf_counter()
        for _ in range(3):
            session.run(None, feed)
        return time.perf_counter() - start

    ratios, end = [], time.perf_counter() + 2
    while time.perf_counter() < end:
        ratios.append(seconds(original) / seconds(small))
    return float(np.median(ratios))


def table(rows: dict[str, dict]) -> list[list[str]]:
    header = ["Model", "Budget", "Original", "Result", "MACs kept", "Speed-up, reported"]
    header += ["Timed again", "Reloads identically", "Time", "One pass", "Peak memory"]
    return [header] + [
        [
            ROWS[name][0],
            f"`{name.split()[1]}`",
            f"{row['original']:.2%}",
            f"**{row['result']:.2%}**",
            f"{row['macs']:.0%}",
            f"{row['reported_speedup']:.2f}x",
            f"{row['speedup']:.2f}x",
            "yes" if row["reloads_identically"] else "no",
            f"{row['seconds']:.0f} s",
            f"{row['pass_seconds']:.1f} s",
            f"{row['peak_gb']:.1f} GB",
        ]
        for name, row in rows.items()
    ]


if __name__ == "__main__":
    figures = _check_again(TASKS[sys.argv[1]](), Path(sys.argv[2]))
    Path(sys.argv[2], "again.json").write_text(json.dumps(figures))
