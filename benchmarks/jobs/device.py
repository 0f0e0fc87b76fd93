"""Shrinking for an environment that has no torch, and one thread where this one has two."""

import json
import shlex
import subprocess
import sys
import sysconfig
import venv
from importlib import import_module
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from benchmarks.jobs.manual import COUNTED, blocks, costs

_TINY = """
from torch import manual_seed, nn
def build():
    manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4))
"""


def bare_python(folder: Path) -> Path:
    """Create an environment with only onnxruntime and numpy, and return its interpreter."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for module in (np, onnxruntime):
        (packages / module.__name__).symlink_to(Path(module.__file__).parent)
    return folder / "bin/python"


def _save_photos(quick: bool) -> None:
    if quick:
        pixels = np.random.default_rng(0).random((24, 32, 32, 3))
    else:
        photos = import_module("benchmarks.tasks").case("imagenet")
        images = photos.images("calibration", 320)[0].permute(0, 2, 3, 1).numpy()
        pixels = (images * photos.STD + photos.MEAN).clip(0, 1)
    Path("photos").mkdir()
    for number, each in enumerate(pixels):
        Image.fromarray((255 * each).astype(np.uint8)).save(f"photos/{number}.png")


def run(model: str, quick: bool) -> dict:
    _save_photos(quick)
    Path("tiny.py").write_text(_TINY)
    replacements = {"--profile": "--threads 2 --profile"}
    replacements |= COUNTED | {model: "tiny.py:build"} if quick else {}
    programs = {"python": bare_python(Path("device").resolve())}
    programs["secateurs"] = Path(sys.executable).with_name("secateurs")
    for command in blocks("Another machine", replacements):
        program, *arguments = shlex.split(command.replace("\\\n", ""))
        done = subprocess.run([programs[program], *arguments], stdout=subprocess.PIPE, text=True)
        if done.returncode not in (0, 3):
            raise RuntimeError(f"{command} failed")
        if "shrink" in arguments:
            summary = done.stdout
    report, checked = json.loads(Path("small/report.json").read_text()), json.loads(done.stdout)
    measured, predicted = checked["measured"], checked["reported"]
    return costs(report) | {
        "speedup": measured["speedup"],
        "quality": f"Predicted {predicted['speedup']:.2f}x and {predicted['latency_ms']:.2f} ms, "
        f"measured {measured['latency_ms']:.2f} ms",
        "checked": checked,
        "summary": summary,
        "has_torch": not subprocess.run([programs["python"], "-c", "import torch"]).returncode,
    }
