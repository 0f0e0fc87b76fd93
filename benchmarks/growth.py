"""The time and memory of `shrink` with ten times the calibration data."""

import time

import secateurs as sec
from benchmarks.machine import watching_memory
from benchmarks.rows import GROWTH
from benchmarks.tasks import case, has_data


def names() -> list[str]:
    return list(GROWTH) if has_data("the growth") else []


def run(name: str) -> dict:
    cifar = case("cifar_resnet")
    model, (images, _) = cifar.pretrained(20), cifar.images("train")
    options = {"eval_data": images[:8], "target": sec.Target(runtime="torch"), "progress": False}
    start = time.perf_counter()
    with watching_memory() as memory:  # Reading the images takes more memory than `shrink` does.
        sec.shrink(model, images, methods="prune", macs=0.5, max_examples=int(name), **options)
    return {"seconds": time.perf_counter() - start, "peak_gb": memory["peak_gb"]}
