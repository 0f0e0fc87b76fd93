"""The hardware that times hold for."""

import os
import platform
import re
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import torch

from secateurs._runtimes.target import Target

_ENOUGH_CORES = 0.85
# Those that decide how fast float and int8 kernels run, by their names in Linux.
_FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx_vnni": "AVX-VNNI",
    "avx512_vnni": "AVX-512 VNNI",
    "amx_int8": "AMX",
    "asimd": "NEON",
    "asimddp": "dot product",
    "i8mm": "I8MM",
    "sve": "SVE",
}


@dataclass(frozen=True)
class Machine:
    cpu: str
    cpu_features: tuple[str, ...]
    threads: int | None
    gpu: str | None = None
    is_remote: bool = False  # Its times are predicted from a profile.


class CpuLoad:
    """Watches, from now on, how much of this process's cores other programs use."""

    def __init__(self, target: Target) -> None:
        self._threads, self._start = target.threads, self._seconds()

    def was_high(self) -> bool:
        """Whether they left the timed threads clearly fewer cores than those need."""
        cores, (wall, others) = len(_own_cores()), self._seconds() - self._start
        needed = min(self._threads or psutil.cpu_count(logical=False) or cores, cores)
        return bool(wall > 1 and cores - others / wall < _ENOUGH_CORES * needed)

    @staticmethod
    def _seconds() -> np.ndarray:
        times = psutil.cpu_times(percpu=True)
        busy = sum(times[n].user + times[n].system for n in _own_cores() if n < len(times))
        own = sum(os.times()[:4])  # with the processes that this one has waited for
        return np.array([time.monotonic(), busy - own])


def _own_cores() -> list[int]:
    process = psutil.Process()
    return (
        process.cpu_affinity()
        if hasattr(process, "cpu_affinity")
        else [*range(os.cpu_count() or 1)]
    )


def local_machine(target: Target) -> Machine:
    device = torch.device(target.device)
    on_gpu = device.type == "cuda" and torch.cuda.is_available()
    gpu = torch.cuda.get_device_name(device) if on_gpu else None
    return Machine(*_processor(), target.threads and int(target.threads), gpu)


@cache
def _processor() -> tuple[str, tuple[str, ...]]:
    """Return the CPU's name and features."""
    file = Path("/proc/cpuinfo")
    text = file.read_text() if file.is_file() else ""
    named = re.search(r"^model name\s*: (.+)", text, re.MULTILINE)
    words = set(text.split())
    features = tuple(title for flag, title in _FEATURES.items() if flag in words)
    name = named[1] if named else platform.processor() or platform.machine()
    return name, features or (torch.backends.cpu.get_cpu_capability(),)
