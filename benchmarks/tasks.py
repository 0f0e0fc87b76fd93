"""The trained models and their data, from the folder that SECATEURS_SHARED names."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd
import timm
import torch
import transformers
from torch import Tensor, nn

EXAMPLES = 1024
# The two largest models get less, so that each of their rows takes minutes on two cores.
VIT_EXAMPLES, VIT_TEST_EXAMPLES = 128, 400
GPT2_TEXTS, GPT2_TEST_EVERY = 16, 20
_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_tokenizer = cache(transformers.AutoTokenizer.from_pretrained)


@dataclass(frozen=True)
class Task:
    model: nn.Module
    calibration: list[dict[str, Tensor]]  # batches of keywords, without labels
    test: list[tuple[dict[str, Tensor], Tensor]]
    timed: dict[str, Tensor]
    inner: str  # the layers whose outputs stay inside a block, as a hint for the peers
    is_text: bool = False  # judged by perplexity


def shared_folder() -> Path | None:
    folder = Path(os.environ.get("SECATEURS_SHARED", ""))
    return folder if (folder / "data").is_dir() and (folder / "cases").is_dir() else None


def has_data(suite: str) -> bool:
    if shared_folder() is None:
        print(f"Skipping {suite}: SECATEURS_SHARED must name the folder with data/ and cases/.")
    return shared_folder() is not None


def case(name: str):
    sys.dont_write_bytecode = True
    sys.path.append(str(shared_folder() / "cases"))
    return importlib.import_module(name)


def _images(
    model: nn.Module, calibration: Tensor, test: tuple[Tensor, Tensor], size: int, inner: str
) -> Task:
    name = next(iter(inspect.signature(model.forward).parameters))
    batches = zip(*(each.split(size) for each in test), strict=True)
    return Task(
        model.eval(),
        [{name: x} for x in calibration.split(size)],
        [({name: x}, labels) for x, labels in batches],
        {name: calibration[:1].clone()},
        inner,
    )


def _cifar(depth: int) -> Task:
    cifar = case("cifar_resnet")
    images, _ = cifar.images("train")
    chosen = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:EXAMPLES]
    return _images(cifar.pretrained(depth), images[chosen], cifar.images("test"), 64, r".*\.conv1")


def _imagenet(name: str, inner: str) -> Task:
    photos, model = case("imagenet"), timm.create_model(name, pretrained=True)
    return _images(model, photos.images("calibration")[0], photos.images("test"), 8, inner)


def vit() -> Task:
    photos = case("imagenet")
    mean, spread = (torch.tensor(each).view(3, 1, 1) for each in (photos.MEAN, photos.STD))
    calibration, _ = photos.images("calibration", VIT_EXAMPLES)
    test, labels = photos.images("test", VIT_TEST_EXAMPLES)
    for images in (calibration, test):
        images.mul_(spread).add_(mean).mul_(2).sub_(1)
    name = "google/vit-base-patch16-224"
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return _images(model, calibration, (test, labels), 4, r".*(fc1|[qkv]_proj)")


def gpt2(every: int = GPT2_TEST_EVERY) -> Task:
    name = "openai-community/gpt2"

    def windows(split: str) -> list[Tensor]:
        text = (shared_folder() / f"data/wikitext2-{split}.txt").read_text(encoding="utf-8")
        tokens = _tokenizer(name)(text, return_tensors="pt", verbose=False).input_ids
        return list(tokens.split(1024, 1)[:-1])

    valid = windows("valid")
    return Task(
        transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).eval(),
        [{"input_ids": each} for each in valid[:: len(valid) // GPT2_TEXTS][:GPT2_TEXTS]],
        [({"input_ids": each}, each) for each in windows("test")[::every]],
        {"input_ids": valid[0][:, :128].clone()},
        "",
        is_text=True,
    )


def _encoded(texts, **options) -> dict[str, Tensor]:
    options = {"padding": True, "return_token_type_ids": False} | options
    return dict(_tokenizer(_DISTILBERT)(list(texts), return_tensors="pt", **options))


def _sst2(split: str) -> pd.DataFrame:
    return pd.read_csv(shared_folder() / f"data/sst2-{split}.tsv", sep="\t", quoting=3)


def sst2_batches(split: str, count: int | None = None) -> list[tuple[dict[str, Tensor], Tensor]]:
    table = _sst2(split).sample(count, random_state=0) if count else _sst2(split)
    table = table.iloc[table.sentence.str.len().argsort(kind="stable")]
    parts = (table[start : start + 32] for start in range(0, len(table), 32))
    return [(_encoded(part.sentence), torch.tensor(list(part.label))) for part in parts]


def distilbert() -> Task:
    return Task(
        transformers.AutoModelForSequenceClassification.from_pretrained(_DISTILBERT).eval(),
        [inputs for inputs, _ in sst2_batches("train", EXAMPLES)],
        sst2_batches("dev"),
        _encoded([" ".join(_sst2("train").sentence[:8])], max_length=32, truncation=True),
        r".*\.(lin1|[qkv]_lin)",
    )


TASKS: dict[str, Callable[[], Task]] = {
    "ResNet-20": lambda: _cifar(20),
    "ResNet-56": lambda: _cifar(56),
    "ResNet-18": lambda: _imagenet("resnet18.a1_in1k", r".*\.conv1"),
    "ResNet-50": lambda: _imagenet("resnet50.a1_in1k", r".*\.conv[12]"),
    "DistilBERT": distilbert,
    "ViT-B/16": vit,
    "GPT-2": gpt2,
}
