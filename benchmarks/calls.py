"""The time of each command and each Python call, beside a script of stock calls."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from huggingface_hub import hf_hub_download

from benchmarks.rows import CALLS
from benchmarks.store import ROOT
from benchmarks.tasks import has_data, shared_folder, write_photos

_EXAMPLES, _AUDITED = 1000, 256


def names() -> list[str]:
    return list(CALLS) if has_data("the times of the commands") else []


def run(name: str) -> dict:
    spec, flags, repository = CALLS[name], "", ""
    if spec.endswith(".onnx"):
        repository, _, file = spec.partition(":")
        spec, flags = hf_hub_download(repository, file), f"--tokenizer {repository}"
    with tempfile.TemporaryDirectory() as scratch:
        write = write_photos if spec.startswith("timm:") else _write_texts
        data, few = (write(Path(scratch, f"{n}"), n) for n in (_EXAMPLES, _AUDITED))
        shrink = f"shrink {spec} {flags} --data {data} -o small"
        commands = {
            "inspect": f"inspect {spec} {flags}",  # first, since it may download
            "stock": f"{ROOT / 'benchmarks/one_liner.py'} {spec} {data}",
            "shrink": shrink,
            "audit": f"audit {spec} small {flags} --data {few}",
            "measure": f"measure {spec} small {flags}",
            "explore": f"explore {spec} {flags} --data {data} --minutes 1 -o frontier",
            "help": "--help",
            "python": f"-P {ROOT / 'benchmarks/python_calls.py'} {spec} {data} {repository}",
            "slip": f"{shrink} --speedup 0.5",
        }
        figures = {}
        for call, command in commands.items():
            is_script = call in ("stock", "python")
            program = Path(sys.executable).with_name("python" if is_script else "secateurs")
            start, arguments = time.perf_counter(), [program, *command.split()]
            ended = subprocess.run(arguments, cwd=scratch, capture_output=True, text=True)
            figures[call] = time.perf_counter() - start
            if call == "explore" and ended.returncode and "--minutes is too short" in ended.stderr:
                figures["explore_refused"] = True
            elif ended.returncode not in {"slip": [1], "audit": [0, 3, 4]}.get(call, [0]):
                raise RuntimeError(f"{command} failed: {ended.stderr}")
            if call == "python":
                figures[call] = json.loads(ended.stdout.splitlines()[-1])
            found = re.search(r"Estimated time: about (\d+) (s|min)", ended.stderr)
            if found and call == "shrink":
                figures["estimate"] = int(found[1]) * (60 if found[2] == "min" else 1)
    return figures


def _write_texts(stem: Path, count: int) -> Path:
    table = pd.read_csv(shared_folder() / "data/sst2-train.tsv", sep="\t", quoting=3)
    (file := stem.with_suffix(".txt")).write_text("\n".join(table.sentence[:count]))
    return file
