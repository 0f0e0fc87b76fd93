"""The recipes of docs/deployment.md. Each module sets one up, follows it and judges the result."""

import tempfile
from contextlib import chdir
from importlib import import_module

import torch

ROWS = {
    "YOLOv8n": ("detector", "yolov8n.yaml"),
    "YOLO11n": ("detector", "yolo11n.yaml"),
    "MiniLM": ("embedder", "sentence-transformers/all-MiniLM-L6-v2"),
    "U-Net": ("unet", ""),
    "Whisper": ("generation", "openai/whisper-tiny"),
    "GPT-2": ("generation", "openai-community/gpt2"),
    "ResNet-18, predicted": ("device", "timm:resnet18.a1_in1k"),
}


def names() -> list[str]:
    return list(ROWS) if import_module("benchmarks.tasks").has_data("the jobs") else []


def run(name: str, quick: bool = False) -> dict:
    """A quick run has tiny models and counted budgets, and needs no data from outside."""
    module, model = ROWS[name]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return import_module(f"benchmarks.jobs.{module}").run(model, quick)


def table(rows: dict[str, dict]) -> list[list[str]]:
    return [["Model", "Speed-up", "Parameters kept", "Quality"]] + [
        [name, f"{row['speedup']:.2f}x", f"{row['params']:.0%}", row["quality"]]
        for name, row in rows.items()
    ]
