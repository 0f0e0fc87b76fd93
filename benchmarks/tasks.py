"""The trained models and their data, from the folder that SECATEURS_SHARED names."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import timm
import torch
import transformers
from torch import Tensor, nn

EXAMPLES = 1024
# For pruning, the two largest models get less, so that a row takes minutes on two cores.
VIT_EXAMPLES, VIT_TEST_EXAMPLES = 128, 400
GPT2_TEXTS, GPT2_TEST_EVERY = 16, 20
_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_tokenizer = cache(transformers.AutoTokenizer.from_pretrained)

Batches = list[tuple[dict[str, Tensor], Tensor]]
Run = Callable[[dict[str, Tensor]], Tensor]


@dataclass(frozen=True)
class Task:
    model: nn.Module
    calibration: list[dict[str, Tensor]]  # batches of keywords, without labels
    read_test: Callable[[], Batches]  # called late, so that it adds nothing to the peak memory
    timed: dict[str, Tensor]
    inner: str  # the layers whose outputs stay inside a block, as a hint for the peers
    is_text: bool = False  # judged by perplexity
    tokenizer: Any = None  # of an embedder, which is judged by Spearman's correlation on STS-B
    score: Callable[[Run], float] | None = None  # if the task has a metric of its own
    runtime: str = "onnxruntime"
    is_file: bool = False  # whether `shrink` gets only the model's ONNX file

    @cached_property
    def test(self) -> Batches:
        return self.read_test()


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
    model: nn.Module,
    calibration: Tensor,
    test: Callable[[], tuple[Tensor, Tensor]],
    size: int,
    inner: str,
) -> Task:
    name = next(iter(inspect.signature(model.forward).parameters))

    def read_test() -> Batches:
        batches = zip(*(each.split(size) for each in test()), strict=True)
        return [({name: x}, labels) for x, labels in batches]

    return Task(
        model.eval(),
        [{name: x} for x in calibration.split(size)],
        read_test,
        {name: calibration[:1].clone()},
        inner,
    )


def _cifar(depth: int) -> Task:
    cifar = case("cifar_resnet")
    images, _ = cifar.images("train")
    chosen = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:EXAMPLES]
    test = partial(cifar.images, "test")
    return _images(cifar.pretrained(depth), images[chosen], test, 64, r".*\.conv1")


def _imagenet(name: str, inner: str) -> Task:
    photos, model = case("imagenet"), timm.create_model(name, pretrained=True)
    return _images(model, photos.images("calibration")[0], partial(photos.images, "test"), 8, inner)


def vit(examples: int | None = None, test_examples: int | None = None) -> Task:
    photos = case("imagenet")
    mean, spread = (torch.tensor(each).view(3, 1, 1) for each in (photos.MEAN, photos.STD))

    def read(split: str, count: int | None) -> tuple[Tensor, Tensor]:
        images, labels = photos.images(split, count)
        return images.mul_(spread).add_(mean).mul_(2).sub_(1), labels

    name, test = "google/vit-base-patch16-224", partial(read, "test", test_examples)
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return _images(model, read("calibration", examples)[0], test, 4, r".*(fc1|[qkv]_proj)")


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
        lambda: [({"input_ids": each}, each) for each in windows("test")[::every]],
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
        partial(sst2_batches, "dev"),
        _encoded([" ".join(_sst2("train").sentence[:8])], max_length=32, truncation=True),
        r".*\.(lin1|[qkv]_lin)",
    )


class Embedder(nn.Module):
    """The mean of a text's tokens, as sentence-transformers pools them."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens, mask = self.encoder(input_ids, attention_mask)[0], attention_mask[..., None]
        return (tokens * mask).sum(1) / mask.sum(1)


def stsb(split: str) -> pd.DataFrame:
    return pd.read_csv(shared_folder() / f"data/stsb-{split}.tsv", sep="\t", quoting=3)


def embedder(name: str) -> Task:
    tokenizer, table = _tokenizer(name), stsb("train")
    encoded = partial(tokenizer, padding=True, return_token_type_ids=False, return_tensors="pt")
    texts = sorted([*table.sentence1[: EXAMPLES // 2], *table.sentence2[-EXAMPLES // 2 :]], key=len)
    batches = [dict(encoded(texts[start : start + 32])) for start in range(0, EXAMPLES, 32)]
    timed = dict(encoded([" ".join(texts[-8:])], max_length=32, truncation=True))
    return Task(Embedder(name).eval(), batches, list, timed, "", tokenizer=tokenizer)


def _scored(name: str) -> Task:
    return getattr(importlib.import_module("benchmarks.scored_tasks"), name)()


TASKS: dict[str, Callable[[], Task]] = {
    "ResNet-20": lambda: _cifar(20),
    "ResNet-56": lambda: _cifar(56),
    "ResNet-18": lambda: _imagenet("resnet18.a1_in1k", r".*\.conv1"),
    "ResNet-50": lambda: _imagenet("resnet50.a1_in1k", r".*\.conv[12]"),
    "DistilBERT": distilbert,
    "MobileNetV3": lambda: _imagenet("mobilenetv3_large_100.ra_in1k", ""),
    "EfficientNet-B0": lambda: _imagenet("efficientnet_b0.ra_in1k", ""),
    "ConvNeXt-T": lambda: _imagenet("convnext_tiny.fb_in1k", ""),
    "ViT-B/16": partial(vit, VIT_EXAMPLES, VIT_TEST_EXAMPLES),
    "ViT-B": vit,
    "MiniLM": partial(embedder, "sentence-transformers/all-MiniLM-L6-v2"),
    "GPT-2": gpt2,
    "Reranker, in batches": partial(_scored, "batched_reranker"),
    "e5-small, in batches": partial(_scored, "retriever"),
    "BERT NER": partial(_scored, "tagger"),
}
_VARIANTS = {"": {}, "on OpenVINO": {"runtime": "openvino"}, "as an ONNX file": {"is_file": True}}


def load_task(name: str) -> tuple[str, Task]:
    """Load a model whose name may be followed by a comma and a variant. Return the plain name."""
    model, _, variant = (name, "", "") if name in TASKS else name.partition(", ")
    return model, replace(TASKS[model](), **_VARIANTS[variant])


def write_photos(folder: Path, count: int | None = None) -> Path:
    """Write the calibration photographs as files, without labels."""
    folder.mkdir()
    table = pd.read_parquet(shared_folder() / "data/imagenet-calibration.parquet")
    for number, image in enumerate(table.image[:count]):
        (folder / f"{number}.jpg").write_bytes(image)
    return folder
