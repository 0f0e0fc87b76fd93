"""Computing in bfloat16, which is two to three times as fast on some CPUs.

The rounding suits passes through a model and Gram matrices, but not their solves.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._data.devices import has_bfloat16
from secateurs._data.isolation import seeded
from secateurs._data.models import count_parameters, throwaway
from secateurs._fit.calibration import LARGE_MACS, Calibration, is_large
from secateurs._fit.output_loss import output_loss
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.nodes import Trace
from secateurs._graph.trace.replay import Programs

_NEGLIGIBLE, _TOLERABLE = 3e-4, 1.5e-3  # losses
_TOKENS_EACH_EXAMPLE = 16
_MANY_PARAMETERS = 1e7
_suits_bfloat16: WeakKeyDictionary[Trace, bool] = WeakKeyDictionary()


def passes_in_bfloat16(analysis: Analysis, calibration: Calibration) -> bool:
    """Whether a large model should keep activations in bfloat16, which also halves their memory."""
    floats = [each for each in analysis.tensors.values() if each.is_floating_point()]
    is_plain = all(each.is_cpu and each.dtype == torch.float32 for each in floats)
    if not (is_plain and has_bfloat16(torch.device("cpu")) and is_large(analysis)):
        return False
    if analysis.trace not in _suits_bfloat16:
        # Rounding could send a token to another expert, and a recording holds only one path.
        is_close = not analysis.trace.decisions and _moved(analysis, calibration) <= _TOLERABLE
        _suits_bfloat16[analysis.trace] = is_close
    return _suits_bfloat16[analysis.trace]


def _moved(analysis: Analysis, calibration: Calibration) -> float:
    call, outputs = calibration.batches[0].call, []
    for bfloat16 in (False, True):
        with seeded(0):
            program = Programs(analysis.plain_model, bfloat16=bfloat16)(call)
            try:
                program.advance(live := program.start(call), 0, len(program.trace.nodes))
            except RuntimeError:  # An operator refuses the type, or a mix of two.
                return float("inf")
        outputs.append([program.tensor(each, live) for each in program.trace.outputs])
    return output_loss(outputs[0], outputs[1], call) / call.size


def quick_outputs(call: Call, model: nn.Module, bfloat16: bool) -> list[Tensor]:
    """Run the model in bfloat16 if that is wanted and its code allows it."""
    if bfloat16:
        with suppress(RuntimeError), torch.autocast("cpu", torch.bfloat16):
            return call.outputs(model)
    return call.outputs(model)


def fast_products(analysis: Analysis, calibration: Calibration) -> AbstractContextManager[None]:
    """Let products of float32 tensors round their operands, if a large model's outputs hardly move.

    Only AMX does round. On other CPUs this selects oneDNN, which on AMD's is twice as fast as MKL.
    """
    if not is_large(analysis):
        return nullcontext()
    if passes_in_bfloat16(analysis, calibration):
        return _products_in("bf16")
    call = calibration.batches[0].call
    with seeded(0):
        exact = call.outputs(throwaway(analysis.model))
    with seeded(0), _products_in("bf16"):
        moved = output_loss(exact, call.outputs(throwaway(analysis.model)), call) / call.size
    return _products_in("bf16") if moved <= _NEGLIGIBLE else nullcontext()


def rounded_products(parameters: float) -> AbstractContextManager[None]:
    """Round to bfloat16 in the block if a language model is large. Such models were trained so."""
    return _products_in("bf16") if is_large_generator(parameters) else nullcontext()


def is_large_generator(parameters: float) -> bool:
    return parameters * _TOKENS_EACH_EXAMPLE > LARGE_MACS


@contextmanager
def exact_products() -> Iterator[None]:
    with _products_in("ieee"):
        yield


@contextmanager
def quick_exact_products(model: nn.Module) -> Iterator[None]:
    """Select oneDNN for a large model, unless it would round. It is slower on small products."""
    gains = count_parameters(model) > _MANY_PARAMETERS and not _rounds_products()
    with _products_in("bf16") if gains else nullcontext():
        yield


@cache
def _rounds_products() -> bool:
    ones = torch.ones(256, 256, dtype=torch.float32, device="cpu")
    with _products_in("bf16"):
        return not torch.equal((ones + 2**-12) @ ones, ones * (256 + 2**-4))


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
