"""What an audit adds to the time of running both models, and the memory that it takes."""

import copy
import time

import numpy as np
import pandas as pd
import torch
from torch import nn

import secateurs as sec
from benchmarks import tasks
from benchmarks.store import peak_gb, result_file

_CIFAR_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_ON_TORCH = {"target": sec.Target(runtime="torch"), "progress": False}


def _resnet():
    cifar = tasks.case("cifar_resnet")
    model, (images, labels) = cifar.pretrained(56), cifar.images("test")
    small = sec.shrink(model, cifar.images("train")[0], macs=0.6, max_examples=256, **_ON_TORCH)
    pixels = np.load(tasks.shared_folder() / "data/ood-32px.npz")["images"] / np.float32(255)
    strangers = ((pixels - cifar.MEAN) / cifar.STD).transpose(0, 3, 1, 2).astype(np.float32)
    extras = {
        "class_names": _CIFAR_CLASSES.split(),
        "ood_data": strangers,
        "checks": ["laca", "noise", "universal", "jacobian"],
        "show_examples": True,
    }
    return model, small.model, list(zip(images.split(64), labels.split(64), strict=True)), extras


def _adult():
    people = pd.read_csv(tasks.shared_folder() / "data/adult.csv.gz")
    columns = pd.get_dummies(people.drop(columns=["income", "split"])).to_numpy(np.float32)
    x = torch.tensor((columns - columns.mean(0)) / columns.std(0))
    y, test = (
        torch.tensor(each.to_numpy()) for each in (people.income == ">50K", people.split == "test")
    )
    torch.manual_seed(0)
    layers = nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for rows in (~test).nonzero()[:, 0].repeat(5).split(256):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows].long()).backward()
        optimizer.step()
    small = sec.shrink(model.eval(), x[~test], params=0.1, **_ON_TORCH)
    batches = list(zip(x[test].split(512), y[test].split(512), strict=True))
    extras = {"subgroups": people[test.numpy()][["sex", "race"]], "checks": ["lipschitz"]}
    return model, small.model, batches, extras


def _gpt2(every: int = 1):
    task = tasks.gpt2(every)
    shallower = copy.deepcopy(task.model)
    del shallower.transformer.h[-2]
    return (
        task.model,
        shallower,
        [(inputs["input_ids"], labels) for inputs, labels in task.test],
        {},
    )


MODELS = {"ResNet-56": _resnet, "Adult MLP": _adult, "GPT-2": _gpt2}


def names() -> list[str]:
    return list(MODELS) if tasks.has_data("audits") else []


def run(name: str, **options) -> dict:
    """The page with every extra is left beside the row's figures."""
    original, candidate, batches, extras = MODELS[name](**options)
    audit, start = sec.audit, time.perf_counter()
    with torch.no_grad():
        for inputs, _ in batches:
            original(inputs)
            candidate(inputs)
    middle = time.perf_counter()
    report = audit(original, candidate, batches, progress=False)
    end = time.perf_counter()
    peak = peak_gb()
    if extras:
        report = audit(original, candidate, batches, progress=False, **extras)
    for suffix in (".html", ".report.json"):
        report.save(result_file("audits", name, suffix))
    return {
        "examples": report.to_dict()["examples"],
        "both_seconds": middle - start,
        "audit_seconds": end - middle,
        "peak_gb": peak,
    }


def table(rows: dict[str, dict]) -> list[list[str]]:
    return [["Model", "Examples", "Running both", "`audit`", "Added", "Peak memory"]] + [
        [
            name,
            f"{row['examples']:,}",
            f"{row['both_seconds']:.2f} s",
            f"{row['audit_seconds']:.2f} s",
            f"{row['audit_seconds'] / row['both_seconds'] - 1:+.0%}",
            f"{row['peak_gb']:.2f} GB",
        ]
        for name, row in rows.items()
    ]
