"""Where the rows' figures are kept between runs."""

import json
import re
import resource
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def result_file(suite: str, name: str, suffix: str = ".json") -> Path:
    folder = ROOT / "benchmarks/results" / suite
    folder.mkdir(parents=True, exist_ok=True)
    return folder / (re.sub(r"[ /]", "_", name) + suffix)


def peak_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def saved(suite: str, name: str) -> dict | None:
    file = result_file(suite, name)
    return json.loads(file.read_text()) if file.exists() else None
