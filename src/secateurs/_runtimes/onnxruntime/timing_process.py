"""Timing ONNX files in new processes, which is how they will be served.

This module is also the program that those processes run, so it must not import torch.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from secateurs._errors import SecateursError
from secateurs._runtimes.onnxruntime.on_device import open_session
from secateurs._runtimes.timing import Instance, take_turns


class TimedFile(NamedTuple):
    file: str
    lengths: dict[str, int]  # at which its dynamic axes are fixed


def in_new_process(files: Sequence[TimedFile], inputs: Path, threads: int | None) -> Instance:
    """`inputs` is an .npz file with the arrays of one call, in their order."""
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
    arrays, runs = [*np.load(inputs).values()], []
    for file, lengths in files:
        session = open_session(Path(file), threads, lengths=lengths)
        feed = {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)}
        runs.append(partial(session.run, None, feed))
    # One call a turn. Over several, a result that fits the CPU's cache gains another tenth, which
    # it would lose again wherever anything else runs between its calls.
    print(json.dumps(take_turns(runs, seconds_each=0)))


if __name__ == "__main__":
    _main()
