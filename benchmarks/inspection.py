"""How long `inspect` takes, and how that grows with depth."""

import time

import timm
import torch
import transformers

import secateurs as sec
from benchmarks.rows import INSPECTION


def _resnet(times: int):
    layers = [times * count for count in (3, 4, 6, 3)]
    return timm.models.ResNet(timm.models.resnet.Bottleneck, layers), torch.randn(1, 3, 224, 224)


def _gpt2(times: int):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=12 * times))
    return model, torch.randint(50_000, (1, 32))


MODELS = {"ResNet-50": _resnet, "GPT-2": _gpt2}


def names() -> list[str]:
    return list(INSPECTION)


def run(name: str) -> dict:
    inspect, seconds = sec.inspect, []
    for times in (1, 10):
        model, inputs = MODELS[name](times)
        start = time.perf_counter()
        inspect(model.eval(), inputs)
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds[0], "deep_seconds": seconds[1], "ratio": seconds[1] / seconds[0]}
