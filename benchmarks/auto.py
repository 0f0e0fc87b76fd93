"""`methods="auto"`, and the methods that work on less data, beside other quantizers."""

from benchmarks import quantization
from benchmarks.rows import AUTO
from benchmarks.tasks import has_data


def names() -> list[str]:
    return list(AUTO) if has_data("auto") else []


def run(name: str) -> dict:
    task_name, options = AUTO[name]
    return quantization.measure(task_name, options, 10 if "speedup" in options else 3)
