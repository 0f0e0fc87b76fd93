"""Other tasks, OpenVINO as the runtime, and an ONNX file as the model."""

from benchmarks import quantization
from benchmarks.rows import SERVING
from benchmarks.tasks import has_data


def names() -> list[str]:
    return list(SERVING) if has_data("serving") else []


def run(name: str) -> dict:
    task_name, options = SERVING[name]
    return quantization.measure(task_name, options, 5)
