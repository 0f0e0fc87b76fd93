"""Every recipe against plain distillation, on ResNet-20 at half the MACs."""

from statistics import mean, stdev

import torch
from torchmetrics.functional.classification import multiclass_calibration_error

import secateurs as sec
from benchmarks import machine
from benchmarks.rows import RECIPES
from benchmarks.store import cache_file
from benchmarks.tasks import case, has_data
from benchmarks.training_data import training_data

_STEPS, _SEEDS, _NOISE = 200, 3, 0.2
_VEHICLES = torch.tensor([0, 1, 8, 9])


def names() -> list[str]:
    return list(RECIPES) if has_data("the recipes") else []


def run(name: str) -> dict:
    cifar, training = case("cifar_resnet"), training_data("ResNet-20")
    teacher, (images, labels) = cifar.pretrained(20), cifar.images("test")
    if not (folder := cache_file("recipes", f"student {machine.commit()}")).exists():
        options = {"macs": 0.5, "target": sec.Target(runtime="torch"), "progress": False}
        sec.shrink(teacher, training["data"], methods="prune", **options).save(folder)
    noise = _NOISE * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    original, runs = _logits(teacher, images).argmax(1), []
    for seed in range(_SEEDS):
        options = {"recipes": [name] if RECIPES[name] else [], "seed": seed, "progress": False}
        model = sec.distill(sec.load(folder, teacher), teacher, steps=_STEPS, **training, **options)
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
        runs.append({key: 100 * each.double().mean().item() for key, each in figures.items()})
    percents = {key: [each[key] for each in runs] for key in runs[0]}
    return {key: {"mean": mean(each), "deviation": stdev(each)} for key, each in percents.items()}


@torch.no_grad()
def _logits(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(x.to(memory_format=torch.channels_last)) for x in images.split(64)])
