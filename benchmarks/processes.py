"""The same call under torchrun, in one process and in two. Each process has one thread."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import torch
import transformers

import secateurs as sec
from benchmarks import generation_quality, judge
from benchmarks.rows import PROCESSES
from benchmarks.store import ROOT
from benchmarks.tasks import TASKS, has_data
from benchmarks.training_data import training_data


def names() -> list[str]:
    return list(PROCESSES) if has_data("the rows for several processes") else []


def run(name: str) -> dict:
    def in_processes(count: int) -> dict:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command = [*torchrun, f"--nproc-per-node={count}", "-m", __name__, name]
        printed = subprocess.check_output(
            command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        return json.loads(printed.splitlines()[-1])

    return {"one": in_processes(1), "two": in_processes(2)}


def _classifier(name: str, options: dict, count: int):
    """Each process takes a batch of its own, so two need half the steps for the same examples."""
    training = training_data(name)
    task = replace(TASKS[name](), calibration=training.pop("data"))
    options = options | training | {"steps": options["steps"] // count}
    return task.model, task.calibration, options, lambda x: judge.module_quality(x.model, task)


def _generator(name: str, options: dict, count: int):
    hub = f"HuggingFaceTB/{name}-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(hub, dtype="auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub)
    options = options | {"tokenizer": tokenizer, "target": sec.Target(runtime="llama.cpp")}
    data = generation_quality.calibration(tokenizer)
    return model, data, options, lambda x: x.report.to_dict()["divergence"]


def _work(name: str) -> None:
    torch.manual_seed(0)
    prepare = _classifier if name in TASKS else _generator
    model, data, options, quality = prepare(name, PROCESSES[name], int(os.environ["WORLD_SIZE"]))
    start = time.perf_counter()
    result = sec.shrink(model, data, **options)
    seconds = time.perf_counter() - start
    if os.environ["RANK"] == "0":
        print(json.dumps({"seconds": seconds, "result": quality(result)}))


if __name__ == "__main__":
    _work(sys.argv[1])
