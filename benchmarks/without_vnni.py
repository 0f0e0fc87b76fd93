"""Rows of `auto` and `serving` on an x86 CPU without VNNI, where int8 saves much less time."""

from benchmarks import auto, serving
from benchmarks.rows import AUTO, WITHOUT_VNNI
from benchmarks.tasks import has_data
from secateurs._runtimes.onnxruntime.quantize.int8 import products_overflow


def names() -> list[str]:
    if not products_overflow():
        print("Skipping without_vnni: it needs an x86 CPU that lacks VNNI.")
        return []
    return list(WITHOUT_VNNI) if has_data("without_vnni") else []


def run(name: str) -> dict:
    return (auto if name in AUTO else serving).run(name)
