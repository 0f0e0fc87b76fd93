"""Cutting one small member of every timm family, with random weights."""

import contextlib
import re
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import timm
import torch

import secateurs as sec
from benchmarks.rows import FAMILY_GOAL

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import battery
import nets
import oracle

REMOVE = 0.3
TOLERANCE = 1e-5
_SMALL = re.compile(r"atto|femto|pico|nano|tiny|small|mini|xs|_[st]\d*(_|$)|[a-z_]0|18|050|002")


def names() -> list[str]:
    return sorted(timm.list_modules())


def run(family: str) -> dict:
    name = small_member(family)
    options, shape = lighter(name)
    torch.manual_seed(0)
    model, image = nets.enlivened(build(name, options)), torch.randn(1, *shape)
    row = {"model": name, "options": options, "removed": 0.0}
    try:
        result = sec.prune(model, image, remove=REMOVE)
    except sec.SecateursError:
        return row | {"reason": _commonest_pin(model, image)}
    row["removed"] = 1 - nets.size(result.model) / nets.size(model)
    if row["removed"] < FAMILY_GOAL:
        row["reason"] = _commonest_pin(model, image)
    try:
        row["gap"] = oracle.gap(model, result, torch.randn_like(image))
        train_and_reload(result, build(name, options), torch.randn(2, *shape))
    except Exception:
        traceback.print_exc()
        return row | {"failure": "does not run, train or reload"}
    if not row["gap"] < TOLERANCE:
        row["failure"] = f"differs from the masked original by {row['gap']:.0e}"
    return row


def build(name: str, options: dict) -> torch.nn.Module:
    return timm.create_model(name, num_classes=1000, **options)


def small_member(family: str) -> str:
    members = [each for each in timm.list_models(module=family) if not each.startswith("test_")]
    likely = sorted(members, key=lambda name: not _SMALL.search(name))[:6]
    with torch.device("meta"):
        return min(likely, key=lambda name: nets.size(timm.create_model(name)))


def lighter(name: str) -> tuple[dict, tuple[int, ...]]:
    """Return options and an input shape that make a large model smaller, where timm allows it."""
    with torch.device("meta"):
        model = timm.create_model(name)
        shape, options = model.pretrained_cfg["input_size"], {}
        smaller = {"depth": 4} if nets.size(model) > 60e6 else {}
        for option, value in (smaller | ({"img_size": 224} if shape[1] > 288 else {})).items():
            with contextlib.suppress(TypeError, AssertionError):
                timm.create_model(name, **{option: value})
                options[option] = value
    return options, (shape[0], 224, 224) if "img_size" in options else shape


def train_and_reload(result: sec.Result, fresh: torch.nn.Module, images: torch.Tensor) -> None:
    """Check that the cut model trains and reloads, at another batch size than the example's."""
    battery.check_trains(result, images, rate=1e-6)
    with tempfile.TemporaryDirectory() as folder, battery.without_onnx():
        battery.check_reloads(result, fresh, images, folder)


def _commonest_pin(model: torch.nn.Module, image: torch.Tensor) -> str:
    """Return the reason that `inspect` gives for most of the channels that stay whole."""
    rows = [line.split(" | ") for line in str(sec.inspect(model, image)).splitlines()]
    pins = Counter()
    for row in rows:
        if len(row) == 4 and row[1].strip().isdigit():
            pins[f"{row[2].strip()} ({Path(row[3]).name})"] += int(row[1])
    return max((pin for pin in pins if "an output" not in pin), key=pins.get, default="")
