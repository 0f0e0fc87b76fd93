"""The processor on which times were taken."""

import platform
import re
from functools import cache
from pathlib import Path

import torch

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


@cache
def processor() -> tuple[str, tuple[str, ...]]:
    """Its name and its features."""
    file = Path("/proc/cpuinfo")
    text = file.read_text() if file.is_file() else ""
    named = re.search(r"^model name\s*: (.+)", text, re.MULTILINE)
    words = set(text.split())
    features = tuple(title for flag, title in _FEATURES.items() if flag in words)
    name = named[1] if named else platform.processor() or platform.machine()
    return name, features or (torch.backends.cpu.get_cpu_capability(),)
