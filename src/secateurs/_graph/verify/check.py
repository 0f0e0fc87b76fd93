"""Running a cut model against the recording of the original, operator by operator.

Each operator must be the recorded one and give the predicted shapes. On random inputs, it must
also give the kept part of what the original operator gives with the original weights, once the
removed channels are zeroed wherever they are summed over. Together that makes the cut model
equal to the masked original, whatever the example held and however deep the model is.

After a mismatch the run goes on with zeros of the right shape, so one pass finds most of them.
"""

import sys
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._graph.rules.flow import Flow
from secateurs._graph.surgery.apply import sliced
from secateurs._graph.trace.intercept import Interceptor, is_identity
from secateurs._graph.trace.nodes import Node, Value, execute, found, replaced
from secateurs._graph.verify.precision import without_tf32


@dataclass(frozen=True)
class Mismatch:
    """A node at which the cut model does not do what the recording predicts."""

    node: Node
    names: frozenset[str]  # the names in the code that was running
    integers: tuple[int, ...]  # the integers that the operator was given


@dataclass(frozen=True)
class CheckResult:
    """What one run of a cut model against the recording found."""

    mismatches: list[Mismatch]
    reached: int  # the first node that the run did not get to
    outputs: list[Tensor] | None  # None if the run failed, or if any value was substituted


def check(
    small: nn.Module,
    call: Call,
    flow: Flow,
    kept: np.ndarray,
    originals: Mapping[str, Tensor],
    thorough: bool,
) -> CheckResult:
    """Run a cut model against the recording, and return the mismatches.

    Unless `thorough`, values are compared only where an integer argument could mix up channels.
    """
    checker = _Checker(flow, kept, originals, thorough)
    call, outputs = call.fresh(), None
    try:
        with without_tf32(), checker.running():
            outputs = trees.tensors(call.apply(small))
        checker.finish()
    except _Diverged:
        pass
    except Exception as error:
        checker.note_divergence(frame for frame, _ in traceback.walk_tb(error.__traceback__))
    complete = outputs is not None and checker.untouched and not checker.mismatches
    return CheckResult(checker.mismatches, checker.position, outputs if complete else None)


class _Diverged(BaseException):
    """Ends a run that has left the recording. The model's own `except` must not catch it."""


class _Checker(Interceptor):
    def __init__(
        self, flow: Flow, kept: np.ndarray, originals: Mapping[str, Tensor], thorough: bool
    ) -> None:
        super().__init__()
        self._flow, self._trace = flow, flow.trace
        self._originals, self._thorough = originals, thorough
        self._kept = {value: flow.kept_indices(value, kept) for value in flow.axes}
        self._kept_labels = kept
        self._unseen_constants = dict(flow.trace.constants)
        self._generator = torch.Generator().manual_seed(0)
        self._device = next(iter(originals.values())).device
        cut = [n.index for n in self._trace.nodes if self._is_cut(n)]
        # Post-processing that reads values in Python is allowed to take another path.
        self._strict_until = max(cut, default=-1) if self._trace.escapes else len(self._trace.nodes)
        self.position = 0
        self.mismatches: list[Mismatch] = []
        self.untouched = thorough

    def handle(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_identity(op) or self.position > self._strict_until:
            return op(*args, **kwargs)
        node = self._expected()
        tensors = found((args, tuple(kwargs.values())), Tensor)
        if node is None or node.op is not op or len(tensors) != len(node.inputs):
            self.note_divergence(_running_frames())
            raise _Diverged
        self.position += 1
        try:
            return self._decided(node, self._run(node, args, kwargs, tensors))
        except Exception:
            self._note_mismatch(node, _running_frames(), found((args, tuple(kwargs.values())), int))
            return replaced(node.result, Value, self._zeros)

    def finish(self) -> None:
        if self.position <= self._strict_until and self._expected() is not None:
            self.note_divergence([])

    def note_divergence(self, frames: Iterable[FrameType]) -> None:
        self._note_mismatch(self._expected() or self._trace.nodes[-1], frames, [])

    def _note_mismatch(self, node: Node, frames: Iterable[FrameType], integers: list[int]) -> None:
        names = frozenset(name for frame in frames for name in frame.f_code.co_names)
        self.mismatches.append(Mismatch(node, names, tuple(integers)))

    def _expected(self) -> Node | None:
        nodes = self._trace.nodes
        while self.position < len(nodes) and is_identity(nodes[self.position].op):
            self.position += 1
        return nodes[self.position] if self.position < len(nodes) else None

    def _is_cut(self, node: Node) -> bool:
        return any(self._kept[value] for value in (*node.inputs, *node.outputs))

    def _shape(self, value: Value) -> tuple[int, ...]:
        kept = self._kept[value]
        return tuple(len(kept[dim]) if dim in kept else n for dim, n in enumerate(value.shape))

    def _zeros(self, value: Value) -> Tensor:
        return torch.zeros(self._shape(value), dtype=value.dtype, device=self._device)

    def _run(self, node: Node, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Run and check one operator. Any exception counts as a mismatch."""
        _require([t.shape for t in tensors] == [self._shape(value) for value in node.inputs])
        for value, tensor in zip(node.inputs, tensors, strict=True):
            if (constant := self._unseen_constants.pop(value, None)) is not None:
                _require(close(tensor, constant))
        facts = self._flow.facts[node]
        before, now = _plain_arguments(node.args, node.kwargs), _plain_arguments(args, kwargs)
        same_arguments = before == now
        if not self._thorough and same_arguments and self._can_skip(node):
            return replaced(node.result, Value, self._zeros)

        if not self._is_cut(node):
            _require(same_arguments)
        elif facts.random or not all(self._kept_labels[each].all() for each in facts.reduces):
            # There is nothing to compare with, so only sizes may have changed.
            sizes = {(len(s), self._kept_labels[s].sum()) for s in self._flow.labels_at(node)}
            _require(all(a == b or (a, b) in sizes for a, b in zip(before, now, strict=True)))
        elif self._thorough or facts.sizes or not same_arguments:
            self._compare_values(node, args, kwargs, tensors)
        result = node.op(*args, **kwargs)
        if not self._is_decision(node):
            _require([t.shape for t in found(result, Tensor)] == [*map(self._shape, node.outputs)])
        return result

    def _is_decision(self, node: Node) -> bool:
        """Whether the recorded result takes the place of the node's own."""
        return node in self._trace.decisions and not any(self._kept[each] for each in node.outputs)

    def _can_skip(self, node: Node) -> bool:
        """Whether the operator is costly, takes no sizes, and Python never reads its values."""
        heavy = bool(self._flow.facts[node].macs)
        return heavy and node.named.get("groups", 1) == 1 and not self._trace.escapes

    def _decided(self, node: Node, result: Any) -> Any:
        """Substitute the original's top-k, masks and branches, so that the runs stay comparable."""
        if not self._is_decision(node):
            return result

        def recorded(decision: Any, own: Any) -> Any:
            if isinstance(decision, tuple | list):
                return type(decision)(map(recorded, decision, own))
            if decision is None:
                return own
            is_tensor = isinstance(decision, Tensor)
            self.untouched &= torch.equal(decision, own) if is_tensor else decision == own
            return decision.clone() if is_tensor else decision

        return recorded(self._trace.decisions[node], result)

    def _compare_values(self, node: Node, args: Any, kwargs: Any, tensors: list[Tensor]) -> None:
        full: dict[Value, Tensor] = {}
        small: dict[Value, Tensor] = {}
        for value, tensor in zip(node.inputs, tensors, strict=True):
            if value in self._trace.weights and self._kept[value]:
                full[value], small[value] = self._originals[self._trace.weights[value]], tensor
            elif self._kept[value] or (tensor.is_floating_point() and self._is_activation(value)):
                full[value] = self._noise(value, tensor)
                small[value] = sliced(full[value], self._kept[value])
            else:
                full[value] = small[value] = tensor
            if node.mutates:
                full[value], small[value] = full[value].clone(), small[value].clone()
        for value, dim in self._flow.facts[node].sums:
            if (index := self._kept[value].get(dim % value.ndim)) is not None:
                removed = torch.from_numpy(np.setdiff1d(np.arange(value.shape[dim]), index))
                full[value] = full[value].index_fill(dim, removed.to(full[value].device), 0)

        expected = execute(node, full.__getitem__)
        remaining = iter(node.inputs)
        args, kwargs = replaced(
            (args, kwargs), Tensor, lambda _: small[next(remaining)].contiguous()
        )
        actual = found(node.op(*args, **kwargs), Tensor)
        for value, got, wanted in zip(node.outputs, actual, expected, strict=True):
            _require(close(got, sliced(wanted, self._kept[value])))

    def _is_activation(self, value: Value) -> bool:
        """Whether noise may replace the value. Weights, masks and grids must keep theirs."""
        return bool(self._flow.labels_of([value])) and value not in self._trace.weights

    def _noise(self, value: Value, like: Tensor) -> Tensor:
        noise = torch.rand(value.shape, generator=self._generator).sub_(0.5).to(like.device)
        exact = not (value.dtype.is_floating_point or value.dtype.is_complex)
        return (noise > 0 if exact else noise).to(value.dtype)


def _plain_arguments(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    everything = found((args, tuple(kwargs.values())), object)
    return [
        each if each == each else "nan"
        for each in everything
        if not isinstance(each, Tensor | Value)
    ]


def _running_frames() -> Iterable[FrameType]:
    """Yield the model's stack frames, up to where the check called it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not check.__code__:
        if frame.f_code.co_filename != __file__:
            yield frame
        frame = frame.f_back


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the cut model differs from the original here")
