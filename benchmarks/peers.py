"""Other pruning tools at the same budgets, and smaller stock models."""

import math
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import judge, retime
from benchmarks.peer_cuts import TOOLS, Cutter, with_fresh_norms
from benchmarks.rows import BUDGETS, PEERS
from benchmarks.tasks import TASKS, Task, has_data


def names() -> list[str]:
    return list(PEERS) if has_data("the peers") else []


def run(name: str) -> dict:
    ours, peer = PEERS[name]
    task_name, budget = BUDGETS[ours]
    task = TASKS[task_name]()
    original_file, before = judge.original(task_name, task)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        file = Path(scratch, "model.onnx")
        if peer in TASKS:
            variant, model = "trained in full", TASKS[peer]().model
        else:
            share = budget.get("macs") or budget["speedup"] ** -1.2
            try:
                variant, cut, ratio = best_variant(TOOLS[peer](task), task, share)
            except ExceptionGroup as errors:
                return judge.failure("cannot cut this model", errors.exceptions[0])
            if "speedup" in budget:
                ratio = _ratio_for_speed(cut, ratio, task, budget["speedup"], original_file, file)
            model = with_fresh_norms(cut(ratio), task, 512)
        judge.plain_export(model, task, file)
        after = judge.float_quality(model, file, task)
        return {
            "variant": variant,
            "original": before,
            "result": after,
            "drop": judge.drop(before, after, task),
            "macs": count_macs(model, task) / count_macs(task.model, task),
            "speedup": median(judge.speedups(original_file, file, task, 3)),
        }


def count_macs(model: nn.Module, task: Task) -> int:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval()(**task.timed)
    return counter.get_total_flops() // 2


def best_variant(cuts: dict[str, Cutter], task: Task, share: float) -> tuple:
    """Return the name, cutter and ratio of a peer's best variant at that share of the MACs.

    The best is the one that stays closest to the original on calibration data.
    """
    whole, some, tried, errors = count_macs(task.model, task), task.calibration[-4:], [], []
    with torch.no_grad():
        expected = [judge.logits(task.model(**batch)).softmax(1) for batch in some]
    for variant, cut in cuts.items():
        try:
            ratio = _least_ratio(
                lambda r, cut=cut: count_macs(cut(r), task) / whole / share, 1 - share, 6
            )
            model = with_fresh_norms(cut(ratio), task, 32)
            with torch.no_grad():
                scores = [judge.logits(model(**batch)) for batch in some]
        except Exception as error:
            errors.append(error)
            print(variant, repr(error)[:200])
            continue
        loss = sum(map(F.cross_entropy, scores, expected)).item()
        tried.append((math.inf if math.isnan(loss) else loss, variant, cut, ratio))
    if not tried:
        raise ExceptionGroup("Every variant failed.", errors)
    return min(tried)[1:]


def _ratio_for_speed(
    cut: Cutter, start: float, task: Task, speedup: float, original_file: Path, file: Path
) -> float:
    def excess(ratio: float) -> float:
        judge.plain_export(cut(ratio).eval(), task, file, quick=True)
        return speedup / retime.speedup(original_file, file, judge.feed_of(task.timed))

    return _least_ratio(excess, start, 5)


def _least_ratio(excess: Callable[[float], float], ratio: float, steps: int) -> float:
    """Search for the least ratio whose cost is within the budget. A peer may exceed that by 1%."""
    low, high = 0.0, 0.95
    for _ in range(steps):
        if 0.97 < (found := excess(ratio)) <= 1.01:
            return ratio
        low, high = (ratio, high) if found > 1 else (low, ratio)
        margin = (high - low) / 8
        ratio = float(np.clip(1 - (1 - ratio) / found**1.2, low + margin, high - margin))
    return high if high < 0.95 else ratio
