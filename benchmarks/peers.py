"""Other pruning tools at the same budgets, and smaller stock models."""

import math
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import budgets, judge, picture, retime
from benchmarks.peer_cuts import PEERS, Cutter, with_fresh_norms
from benchmarks.store import saved
from benchmarks.tasks import TASKS, Task, has_data

_AGAINST = {
    "ResNet-56 macs=0.5": list(PEERS),
    "ResNet-56 macs=0.33": ["Torch-Pruning", "FastNAS"],
    "ResNet-56 speedup=1.5": ["Torch-Pruning", "torch-kirigami", "ResNet-20"],
    "ResNet-50 speedup=1.5": ["Torch-Pruning", "torch-kirigami"],
    "ResNet-50 speedup=2": ["Torch-Pruning", "ResNet-18"],
    "DistilBERT speedup=3": ["Torch-Pruning", "torch-kirigami"],
    "ViT-B/16 speedup=1.5": ["Torch-Pruning"],
}
ROWS = {f"{ours} {peer}": (ours, peer) for ours, peers in _AGAINST.items() for peer in peers}


def names() -> list[str]:
    return list(ROWS) if has_data("the peers") else []


def run(name: str) -> dict:
    ours, peer = ROWS[name]
    task_name, budget = budgets.ROWS[ours]
    task = TASKS[task_name]()
    original_file, before = judge.original(task_name, task)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        file = Path(scratch, "model.onnx")
        if peer in TASKS:
            variant, model = "trained in full", TASKS[peer]().model
        else:
            share = budget.get("macs") or budget["speedup"] ** -1.2
            variant, cut, ratio = best_variant(PEERS[peer](task), task, share)
            if cut is None:
                return {"failure": variant}
            if "speedup" in budget:
                ratio = _ratio_for_speed(cut, ratio, task, budget["speedup"], original_file, file)
            model = with_fresh_norms(cut(ratio), task, 512)
        judge.plain_export(model, task, file)
        return {
            "variant": variant,
            "original": before,
            "result": judge.float_quality(model, file, task),
            "macs": count_macs(model, task) / count_macs(task.model, task),
            "speedups": judge.speedups(original_file, file, task, 3),
        }


def count_macs(model: nn.Module, task: Task) -> int:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval()(**task.timed)
    return counter.get_total_flops() // 2


def best_variant(cuts: dict[str, Cutter], task: Task, share: float) -> tuple:
    """The one that stays closest to the original on calibration data, at that share of MACs."""
    whole, some, tried, failure = count_macs(task.model, task), task.calibration[-4:], [], ""
    with torch.no_grad():
        expected = [judge.logits(task.model(**batch)).softmax(1) for batch in some]
    for variant, cut in cuts.items():
        try:
            ratio = _least(
                lambda r, cut=cut: count_macs(cut(r), task) / whole / share, 1 - share, 6
            )
            model = with_fresh_norms(cut(ratio), task, 32)
            with torch.no_grad():
                scores = [judge.logits(model(**batch)) for batch in some]
        except Exception as error:
            failure = failure or f"{type(error).__name__}: {str(error).splitlines()[0][:70]}"
            print(variant, repr(error)[:200])
            continue
        loss = sum(map(F.cross_entropy, scores, expected)).item()
        tried.append((math.inf if math.isnan(loss) else loss, variant, cut, ratio))
    return min(tried)[1:] if tried else (failure, None, None)


def _ratio_for_speed(
    cut: Cutter, start: float, task: Task, speedup: float, original_file: Path, file: Path
) -> float:
    def excess(ratio: float) -> float:
        judge.plain_export(cut(ratio).eval(), task, file, quick=True)
        return speedup / retime.speedup(original_file, file, judge.feed_of(task.timed))

    return _least(excess, start, 5)


def _least(excess: Callable[[float], float], ratio: float, steps: int) -> float:
    """The least ratio whose cost is within the budget. A peer may exceed that by 1%."""
    low, high = 0.0, 0.95
    for _ in range(steps):
        if 0.97 < (found := excess(ratio)) <= 1.01:
            return ratio
        low, high = (ratio, high) if found > 1 else (low, ratio)
        margin = (high - low) / 8
        ratio = float(np.clip(1 - (1 - ratio) / found**1.2, low + margin, high - margin))
    return high if high < 0.95 else ratio


def table(rows: dict[str, dict]) -> list[list[str]]:
    lines = [["Model", "Budget", "Tool", "Speed-up", "MACs kept", "Result", "Points lost"]]
    for ours in _AGAINST:
        theirs = {
            peer: rows[name] for name, (own, peer) in ROWS.items() if own == ours and name in rows
        }
        if theirs and (own := saved("budgets", ours)):
            model, budget = ours.split()
            lines.append([model, f"`{budget}`", "**secateurs**", *_cells(own)])
            for peer, row in theirs.items():
                if "failure" in row:
                    lines.append(["", "", f"{peer}: fails with `{row['failure']}`", *[""] * 4])
                else:
                    lines.append(["", "", f"{peer}, {row['variant']}", *_cells(row)])
    return lines


def _cells(row: dict) -> list[str]:
    lost = 100 * (row["original"] - row["result"])
    speedup = np.median(row["speedups"])
    return [f"{speedup:.2f}x", f"{row['macs']:.0%}", judge.shown(row["result"]), f"{lost:.2f}"]


def draw(rows: dict[str, dict]) -> None:
    points = [(ROWS[name][0].split()[0], ROWS[name][1], row) for name, row in rows.items()]
    for name, (model, options) in budgets.ROWS.items():
        if "methods" not in options and (row := saved("budgets", name)):
            points.append((model, "secateurs" + ", MAC budget" * ("macs" in options), row))
    picture.accuracy_against_speed([each for each in points if "failure" not in each[2]])
