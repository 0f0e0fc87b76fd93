"""Every recipe against plain distillation, on ResNet-20 at half the MACs."""

import numpy as np
import torch
from torchmetrics.functional.classification import multiclass_calibration_error

import secateurs as sec
from benchmarks.lessons import training_data
from benchmarks.store import result_file
from benchmarks.tasks import case, has_data

_STEPS, _SEEDS, _NOISE = 200, 3, 0.2
_VEHICLES = torch.tensor([0, 1, 8, 9])
_CLAIMS = {
    "plain": "",
    "low_churn": "Churn",
    "class_weights": "Worst class",
    "class_smoothing": "ECE",
    "superclass_heads": "Grave errors",
    "centralization": "Accuracy",
    "jacobian": "Under noise",
    "mean_teacher": "Accuracy",
}


def names() -> list[str]:
    return list(_CLAIMS) if has_data("the recipes") else []


def run(name: str) -> dict:
    cifar, lesson = case("cifar_resnet"), training_data("ResNet-20")
    teacher, (images, labels) = cifar.pretrained(20), cifar.images("test")
    if not (folder := result_file("recipes", "student", "")).exists():
        options = {"macs": 0.5, "target": sec.Target(runtime="torch"), "progress": False}
        sec.shrink(teacher, lesson["data"], **options).save(folder)
    noise = _NOISE * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    original, runs = _logits(teacher, images).argmax(1), []
    for seed in range(_SEEDS):
        options = {"recipes": [name] if _CLAIMS[name] else [], "seed": seed, "progress": False}
        model = sec.distill(sec.load(folder, teacher), teacher, steps=_STEPS, **lesson, **options)
        answers = (logits := _logits(model, images)).argmax(1)
        hits = (answers == labels).double()
        figures = {
            "Accuracy": hits,
            "Churn": answers != original,
            "Worst class": min(hits[labels == each].mean() for each in range(10)),
            "ECE": multiclass_calibration_error(logits.softmax(1), labels, 10),
            "Grave errors": torch.isin(answers, _VEHICLES) != torch.isin(labels, _VEHICLES),
            "Under noise": _logits(model, images + noise).argmax(1) == labels,
        }
        runs.append({key: each.double().mean().item() for key, each in figures.items()})
    return {key: [each[key] for each in runs] for key in runs[0]}


@torch.no_grad()
def _logits(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(x.to(memory_format=torch.channels_last)) for x in images.split(64)])


def table(rows: dict[str, dict]) -> list[list[str]]:
    def cell(name: str, key: str) -> str:
        values = 100 * np.array(rows[name][key])
        text = f"{values.mean():.2f} ± {values.std(ddof=1):.2f}"
        return f"**{text}**" if key == _CLAIMS[name] else text

    keys = list(next(iter(rows.values())))
    return [["Recipe", *keys]] + [
        [f"`{name}`" if _CLAIMS[name] else "None", *(cell(name, key) for key in keys)]
        for name in rows
    ]
