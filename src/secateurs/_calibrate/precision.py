"""Multiplying float32 tensors in bfloat16, which is about three times as fast on some CPUs.

Sums stay in float32. The rounding suits forward passes and Gram matrices, but not their solves.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from secateurs._calibrate.calibration import LARGE_MACS, Calibration
from secateurs._calibrate.divergence import divergence
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway
from secateurs._graph.analysis import Analysis

_NEGLIGIBLE = 3e-4  # a divergence


def fast_products(analysis: Analysis, calibration: Calibration) -> AbstractContextManager[None]:
    """Round to bfloat16 in the block, if the job is large and the model's outputs hardly move."""
    if not calibration.is_large(analysis):
        return nullcontext()
    call = calibration.batches[0].call
    with seeded(0):
        exact = call.outputs(throwaway(analysis.model))
    with seeded(0), _products_in("bf16"):
        moved = divergence(exact, call.outputs(throwaway(analysis.model)), call) / call.size
    return _products_in("bf16") if moved <= _NEGLIGIBLE else nullcontext()


def rounded_products(macs: float) -> AbstractContextManager[None]:
    """Round to bfloat16 in the block if it has so much work, for models that were trained so."""
    return _products_in("bf16") if macs > LARGE_MACS else nullcontext()


@contextmanager
def exact_products() -> Iterator[None]:
    with _products_in("ieee"):
        yield


@contextmanager
def _products_in(precision: str) -> Iterator[None]:
    operators = torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv  # type: ignore[attr-defined]
    before = [each.fp32_precision for each in operators]
    try:
        for each in operators:
            each.fp32_precision = precision
        yield
    finally:
        for each, value in zip(operators, before, strict=True):
            each.fp32_precision = value
