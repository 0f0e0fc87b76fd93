"""The trained models and their data, from the folder that SECATEURS_SHARED names."""

import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import timm
import torch
import transformers
from torch import Tensor, nn

EXAMPLES = 1024


@dataclass(frozen=True)
class Task:
    model: nn.Module
    calibration: list[dict[str, Tensor]]  # batches of keywords, without labels
    test: list[tuple[dict[str, Tensor], Tensor]]
    timed: dict[str, Tensor]


def shared_folder() -> Path | None:
    folder = Path(os.environ.get("SECATEURS_SHARED", ""))
    return folder if (folder / "data").is_dir() and (folder / "cases").is_dir() else None


def _case(name: str):
    sys.dont_write_bytecode = True
    sys.path.append(str(shared_folder() / "cases"))
    return importlib.import_module(name)


def _images(model: nn.Module, calibration: Tensor, test: tuple[Tensor, Tensor], size: int) -> Task:
    batches = zip(*(each.split(size) for each in test), strict=True)
    return Task(
        model.eval(),
        [{"x": x} for x in calibration.split(size)],
        [({"x": x}, labels) for x, labels in batches],
        {"x": calibration[:1]},
    )


def resnet56() -> Task:
    cifar = _case("cifar_resnet")
    images, _ = cifar.images("train")
    chosen = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:EXAMPLES]
    return _images(cifar.pretrained(56), images[chosen], cifar.images("test"), 64)


def _imagenet(name: str) -> Task:
    photos, model = _case("imagenet"), timm.create_model(name, pretrained=True)
    return _images(model, photos.images("calibration")[0], photos.images("test"), 8)


def distilbert() -> Task:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    train, test = (
        pd.read_csv(shared_folder() / f"data/sst2-{split}.tsv", sep="\t", quoting=3)
        for split in ("train", "dev")
    )

    def encoded(texts, **options) -> dict[str, Tensor]:
        options = {"padding": True, "return_token_type_ids": False} | options
        return dict(tokenizer(list(texts), return_tensors="pt", **options))

    def batches(table: pd.DataFrame) -> list[tuple[dict[str, Tensor], Tensor]]:
        table = table.iloc[table.sentence.str.len().argsort(kind="stable")]
        parts = (table[start : start + 32] for start in range(0, len(table), 32))
        return [(encoded(part.sentence), torch.tensor(list(part.label))) for part in parts]

    return Task(
        transformers.AutoModelForSequenceClassification.from_pretrained(name).eval(),
        [inputs for inputs, _ in batches(train.sample(EXAMPLES, random_state=0))],
        batches(test),
        encoded([" ".join(train.sentence[:8])], max_length=32, truncation=True),
    )


TASKS: dict[str, Callable[[], Task]] = {
    "ResNet-56": resnet56,
    "ResNet-18": lambda: _imagenet("resnet18.a1_in1k"),
    "DistilBERT": distilbert,
}
