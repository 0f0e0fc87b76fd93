"""`shrink` for PyTorch on the CPU, beside bfloat16 and `torch.compile` written by hand."""

import copy
import re
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import secateurs as sec
from benchmarks import budgets, judge
from benchmarks.rows import PYTORCH
from benchmarks.tasks import TASKS, has_data

_ROUNDS, _CALLS = 10, 20


def names() -> list[str]:
    return list(PYTORCH) if has_data("the rows for PyTorch") else []


def run(name: str) -> dict:
    task_name, options = PYTORCH[name]
    task = TASKS[task_name]()
    target, start = sec.Target(runtime="torch", inputs=task.timed), time.perf_counter()
    result = sec.shrink(
        task.model, task.calibration, target=target, eval_data=[task.timed], **options
    )
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as scratch:
        result.save(scratch)
        code = re.findall(r"```python\n(.*?)```", Path(scratch, "README.md").read_text(), re.S)[-1]
        found = {"original": task.model, "args": (), "kwargs": task.timed}
        exec(code.replace('"."', repr(scratch)), found)
    models = task.model, _by_hand(task.model), found["model"]
    with torch.inference_mode():
        rounds = [[_seconds(each, task.timed) for each in models] for _ in range(_ROUNDS)]
        # Compiled models are judged one example at a time, as they are timed.
        quality = [judge.module_quality(_one_by_one(each), task) for each in models]
    speedups = [median(each[0] / each[n] for each in rounds) for n in (1, 2)]
    return {
        "original": quality[0],
        "stock": {"result": quality[1], "speedup": speedups[0]},
        "result": quality[2],
        "speedup": speedups[1],
        "chose": budgets.chosen(result.report.to_dict()["compression"]),
        "seconds": seconds,
    }


def _by_hand(model):
    narrow = copy.deepcopy(model).to(torch.bfloat16, memory_format=torch.channels_last)
    compiled = torch.compile(narrow, options={"freezing": True})
    as_its_own = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    return lambda **inputs: compiled(**{name: x.to(**as_its_own) for name, x in inputs.items()})


def _one_by_one(model):
    def run(**batch):
        rows = zip(*(each.split(1) for each in batch.values()), strict=True)
        return torch.cat([judge.logits(model(**dict(zip(batch, x, strict=True)))) for x in rows])

    return run


def _seconds(model, inputs: dict) -> float:
    times = []
    for _ in range(_CALLS):
        start = time.perf_counter()
        model(**inputs)
        times.append(time.perf_counter() - start)
    return median(times)
