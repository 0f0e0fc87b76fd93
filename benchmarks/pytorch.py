"""`shrink` for PyTorch on the CPU, beside bfloat16 and `torch.compile` written by hand."""

import copy
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import secateurs as sec
from benchmarks import budgets, judge
from benchmarks.rows import PYTORCH
from benchmarks.tasks import TASKS, has_data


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
    models = task.model, by_hand(task.model), from_the_readme(result, task.model, task.timed)
    with torch.inference_mode():
        speedups = judge.speedups_in_turns([partial(each, **task.timed) for each in models])
        # Compiled models are judged one example at a time, as they are timed.
        quality = [judge.module_quality(_one_by_one(each), task) for each in models]
    return {
        "original": quality[0],
        "stock": {"result": quality[1], "speedup": speedups[0]},
        "result": quality[2],
        "speedup": speedups[1],
        "chose": budgets.chosen(result.report.to_dict()["compression"]),
        "seconds": seconds,
    }


def from_the_readme(result: sec.Result, original, inputs: dict):
    with tempfile.TemporaryDirectory() as scratch:
        result.save(scratch)
        code = re.findall(r"```python\n(.*?)```", Path(scratch, "README.md").read_text(), re.S)[-1]
        found = {"original": original, "args": (), "kwargs": inputs}
        exec(code.replace('"."', repr(scratch)), found)
    return found["model"]


def by_hand(model):
    as_its_own = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    narrow = copy.deepcopy(model).to(**as_its_own)
    options = {"freezing": True, "triton.cudagraphs": next(model.parameters()).is_cuda}
    compiled = torch.compile(narrow, options=options)
    return lambda **inputs: compiled(
        **{name: x.to(**as_its_own) if x.ndim == 4 else x for name, x in inputs.items()}
    )


def _one_by_one(model):
    def run(**batch):
        rows = zip(*(each.split(1) for each in batch.values()), strict=True)
        return torch.cat([judge.logits(model(**dict(zip(batch, x, strict=True)))) for x in rows])

    return run
