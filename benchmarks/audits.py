"""What an audit adds to the time of running both models, and the memory that it takes."""

import time

import numpy as np
import pandas as pd
import torch
import transformers
from torch import nn

import secateurs as sec
from benchmarks import tasks
from benchmarks.machine import peak_gb
from benchmarks.rows import AUDITS
from benchmarks.store import cache_file

_CIFAR_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_DISTILGPT2 = "distilbert/distilgpt2"
_PLAIN_SECONDS = 45
_ON_TORCH = {"target": sec.Target(runtime="torch"), "progress": False}


def _resnet():
    cifar = tasks.case("cifar_resnet")
    model, (images, labels) = cifar.pretrained(56), cifar.images("test")
    small = sec.shrink(
        model, cifar.images("train")[0], methods="prune", macs=0.6, max_examples=256, **_ON_TORCH
    )
    pixels = np.load(tasks.shared_folder() / "data/ood-32px.npz")["images"] / np.float32(255)
    ood_batches = ((pixels - cifar.MEAN) / cifar.STD).transpose(0, 3, 1, 2).astype(np.float32)
    extras = {
        "class_names": _CIFAR_CLASSES.split(),
        "ood_data": ood_batches,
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
    small = sec.shrink(model.eval(), x[~test], methods="prune", params=0.1, **_ON_TORCH)
    batches = list(zip(x[test].split(512), y[test].split(512), strict=True))
    extras = {"subgroups": people[test.numpy()][["sex", "race"]], "checks": ["lipschitz"]}
    return model, small.model, batches, extras


def _gpt2():
    task = tasks.gpt2(every=1)
    small = transformers.AutoModelForCausalLM.from_pretrained(_DISTILGPT2, use_cache=False).eval()
    return task.model, small, [(inputs["input_ids"], labels) for inputs, labels in task.test], {}


MODELS = {"ResNet-56": _resnet, "Adult MLP": _adult, "GPT-2": _gpt2}


def names() -> list[str]:
    return list(AUDITS) if tasks.has_data("audits") else []


def run(name: str) -> dict:
    """Time the default audit, and leave a report with every extra check in the cache folder."""
    original, candidate, batches, extras = MODELS[name]()
    audit, both_seconds = sec.audit, _plain_seconds(original, candidate, batches)
    middle = time.perf_counter()
    report = audit(original, candidate, batches, progress=False)
    end = time.perf_counter()
    peak = peak_gb()
    if extras:
        report = audit(original, candidate, batches, progress=False, **extras)
    for suffix in (".html", ".report.json"):
        report.save(cache_file("audits", name, suffix))
    return {
        "examples": report.to_dict()["examples"],
        "both_seconds": both_seconds,
        "audit_seconds": end - middle,
        "added": (end - middle) / both_seconds - 1,
        "peak_gb": peak,
    }


@torch.no_grad()
def _plain_seconds(original: nn.Module, candidate: nn.Module, batches: list) -> float:
    """Time both models over the batches. A long run is extrapolated from its start."""
    original(batches[0][0]), candidate(batches[0][0])
    start, done = time.perf_counter(), 0
    while done < len(batches) and time.perf_counter() < start + _PLAIN_SECONDS:
        original(batches[done][0])
        candidate(batches[done][0])
        done += 1
    return (time.perf_counter() - start) * len(batches) / done
