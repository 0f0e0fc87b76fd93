"""Comparing an exported file with its model, at the sizes in the data and beyond them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.isolation import seeded
from secateurs._data.padding import close_where_read, with_padded_ends
from secateurs._graph.surgery.reductions import UnsupportedInputError
from secateurs._runtimes.onnxruntime.assumptions import SizeAssumptions
from secateurs._runtimes.onnxruntime.axes import (
    Axis,
    is_batch,
    length,
    outputs_if_accepted,
    outputs_or_error,
    resized,
)
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.onnxruntime.source import ExportSource

# Limits on the size of a check beyond the data. An integer input counts as an embedding's row.
_MOST_INPUT_VALUES, _MOST_OUTPUT_VALUES, _VALUES_PER_INTEGER = 2**22, 2**26, 256
_TIE_TRIALS = 6
_ALWAYS_AFFORDABLE = 3  # times the example's size


class _Comparison(Enum):
    SAME = auto()  # also where the model's own code rejects the call
    DIFFERENT = auto()
    FILE_FAILS = auto()


@dataclass(frozen=True)
class AxisCheck:
    """What running the file at other lengths of one axis showed."""

    wrong_at: int | None = None
    refused_at: int | None = None  # a length outside the data, at which the file raises an error
    unchecked_at: int | None = None  # a length that may be wrong, and is too large to run


def matches(source: ExportSource, session: Session, call: Call) -> bool:
    return _compare(source, session, call) is _Comparison.SAME


def matches_example(source: ExportSource, session: Session) -> bool:
    """Check the example, and other values and masks, which may have been taken for constants."""
    if not session.takes(source.call):
        return False
    rolled = trees.mapped(lambda t: t.roll(1) if t.is_floating_point() else t, source.call)
    others = filter(None, (rolled, with_padded_ends(source.call)))
    return _same_outputs(source, source.call, session.outputs(source.call)) and all(
        matches(source, session, each) for each in others
    )


def matches_nearby(source: ExportSource, session: Session, axes: Sequence[Axis]) -> bool:
    """Check one call in which every axis has another length."""
    lengths = {axis: max(length(source.call, axis) // 2, 3) for axis in axes}
    return matches(source, session, _sample(source.call, lengths))


def check_axes(
    source: ExportSource,
    session: Session,
    axes: Sequence[Axis],
    assumptions: Sequence[SizeAssumptions],
) -> dict[Axis, AxisCheck]:
    """Vary each axis alone, and then run the calls from the data, which vary several at once."""
    growth, short = _affordable_growth(source), _short_lengths(source, session, axes)
    checks = {x: _check_axis(source, session, x, assumptions, growth, short) for x in axes}
    if any(check.wrong_at for check in checks.values()):
        return checks
    for call in filter(session.takes, source.others):
        if not matches(source, session, call):
            changed = [axis for axis in axes if length(call, axis) != length(source.call, axis)]
            if not changed:
                raise ValueError("the file's outputs differ from PyTorch's on some of the data")
            # The batch is the last to be blamed. It is checked again once the others are fixed.
            blamed = [axis for axis in changed if not is_batch(axis)] or changed
            return checks | {axis: AxisCheck(wrong_at=length(call, axis)) for axis in blamed}
    return checks


def _check_axis(
    source: ExportSource,
    session: Session,
    axis: Axis,
    assumptions: Sequence[SizeAssumptions],
    growth: float,
    short: dict[Axis, int],
) -> AxisCheck:
    now = length(source.call, axis)
    in_data = {length(call, axis) for call in (source.call, *source.others)}
    required = {n for n in (now // 2, now - 1) if n > 1} or {now + 1, now + 2}
    required |= {n for n in in_data if n <= growth * now}
    suspects = set[int]().union(*(each.breaking_lengths(axis) for each in assumptions))
    # Odd lengths and powers of two often take different paths through a model.
    beyond = {1, 2 * now, 2 * max(in_data) + 1, 2 ** max(in_data).bit_length()}
    refused_at = None
    for n in sorted((required | beyond | suspects) - {now}):
        if n > growth * now:
            break
        result = _compare(source, session, _sample(source.call, short | {axis: n}))
        if result is _Comparison.DIFFERENT or (result is _Comparison.FILE_FAILS and n in required):
            return AxisCheck(wrong_at=n)
        if result is _Comparison.FILE_FAILS:
            refused_at = refused_at or n
    too_large = (n for n in suspects if n > max(growth * now, *in_data))
    return AxisCheck(refused_at=refused_at, unchecked_at=min(too_large, default=None))


def _short_lengths(source: ExportSource, session: Session, axes: Sequence[Axis]) -> dict[Axis, int]:
    """Return lengths that make a check quick, if the file is right at them."""
    calls = source.call, *source.others
    least = {x: 2 if is_batch(x) else min(length(call, x) for call in calls) for x in axes}
    short = {axis: n for axis, n in least.items() if 1 < n < length(source.call, axis)}
    call = _sample(source.call, short)
    is_right = short and outputs_if_accepted(source.model, call) and matches(source, session, call)
    return short if is_right else {}


def _affordable_growth(source: ExportSource) -> float:
    """Return how many times larger than the example a check may be."""
    inputs = sum(
        tensor.numel() * (1 if tensor.is_floating_point() else _VALUES_PER_INTEGER)
        for tensor in trees.tensors(source.call)
    )
    outputs = sum(tensor.numel() for tensor in outputs_if_accepted(source.model, source.call))
    room = min(_MOST_INPUT_VALUES / max(inputs, 1), _MOST_OUTPUT_VALUES / max(outputs, 1))
    return max(room, _ALWAYS_AFFORDABLE)


def _sample(call: Call, lengths: dict[Axis, int]) -> Call:
    """Resize the call, with noise, since repeated entries would hide errors and cause ties."""
    return _with_noise(resized(call, lengths), 0.05)


def _with_noise(call: Call, scale: float, seed: int = 0) -> Call:
    def noisy(tensor: Tensor) -> Tensor:
        # Whole numbers may be masks or counts.
        if not tensor.is_floating_point() or torch.equal(tensor, tensor.round()):
            return tensor
        return tensor * (1 - scale * torch.rand_like(tensor))

    with seeded(seed):
        return trees.mapped(noisy, call)


def _compare(source: ExportSource, session: Session, call: Call) -> _Comparison:
    """What one of our own changes to the model refuses, the file must refuse too."""
    expected = outputs_or_error(source.model, call)
    if isinstance(expected, Exception) and not isinstance(expected, UnsupportedInputError):
        return _Comparison.SAME
    try:
        actual = session.outputs(call)
    except Exception:  # the runtime's errors have no common base
        return _Comparison.FILE_FAILS if isinstance(expected, list) else _Comparison.SAME
    is_same = isinstance(expected, list) and _same_outputs(source, call, actual, expected)
    return _Comparison.SAME if is_same else _Comparison.DIFFERENT


def _same_outputs(
    source: ExportSource, call: Call, actual: list[Tensor], expected: list[Tensor] | None = None
) -> bool:
    """Of an output that is random, or that rounding errors decide, only the shape is compared."""
    expected = expected or outputs_if_accepted(source.model, call)
    if len(actual) != len(expected):
        return False
    inputs = dict(zip(source.input_names, trees.tensors(call), strict=True))
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        # `squeeze()` in a model drops a batch of one, which a file with a dynamic batch keeps.
        if call is not source.call and got.ndim != wanted.ndim:
            got, wanted = got.squeeze(), wanted.squeeze()
        slack = 0.5 if wanted.dtype == torch.float16 else 3
        if close_where_read(got, wanted, inputs, slack):
            continue
        again = outputs_if_accepted(source.model, _with_noise(call, 1e-6), seed=1) or expected
        if got.shape != wanted.shape:
            return False
        is_steady = close_where_read(again[number], expected[number], inputs, slack / 3)
        if is_steady and not _is_a_near_tie(source, call, number, got, slack):
            return False
    return True


def _is_a_near_tie(
    source: ExportSource, call: Call, number: int, got: Tensor, slack: float
) -> bool:
    """Whether the model gives this output on nearly the same input, as one that sorts may."""
    has_floats = any(each.is_floating_point() for each in trees.tensors(call))
    nearby = (_with_noise(call, 1e-4, seed) for seed in range(_TIE_TRIALS * has_floats))
    found = filter(None, (outputs_if_accepted(source.model, each) for each in nearby))
    return any(close(got.squeeze(), outputs[number].squeeze(), slack) for outputs in found)
