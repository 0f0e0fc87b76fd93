"""Timing ONNX files in new processes, which is how they will be served.

This module is also the program that those processes run, so it must not import torch.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from secateurs._errors import SecateursError
from secateurs._runtimes.onnxruntime.on_device import open_session, read_calls, runner
from secateurs._runtimes.turns import Instance, take_turns


class TimedFile(NamedTuple):
    file: str
    lengths: dict[str, int]  # at which its dynamic axes are fixed


def in_new_process(files: Sequence[TimedFile], inputs: Path, threads: int | None) -> Instance:
    """`inputs` holds the arrays of the calls."""
    job = json.dumps([files, str(inputs), threads and int(threads)])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-m", __name__, job]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if ended.returncode:
        cause = ended.stderr.strip().rpartition("\n")[2] or f"status {ended.returncode}"
        raise SecateursError(f"The process that times the model failed ({cause}).")
    return json.loads(ended.stdout.splitlines()[-1])


def _main() -> None:
    files, inputs, threads = json.loads(sys.argv[1])
    calls = read_calls(Path(inputs))
    sessions = [open_session(Path(file), threads, lengths=lengths) for file, lengths in files]
    print(json.dumps(take_turns([[runner(each, x) for x in calls] for each in sessions])))


if __name__ == "__main__":
    _main()
