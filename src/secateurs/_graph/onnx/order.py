"""The order in which a graph's nodes run, and when each value can be freed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from secateurs._graph.onnx.interface import Interface


class Step(NamedTuple):
    """One call of a node's module, with the names of the values that it reads and makes."""

    module: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    finished: tuple[str, ...] = ()  # the values that nothing later reads
    inner: tuple["Step", ...] = ()  # only in the step that stands for the last attention block


class ExecutionOrder:
    """A graph's steps in the orders in which they can run. Copies of a model share it.

    Attributes:
        all: The steps in the file's order.
        preparation: Those that no weight influences, such as the making of masks.
        rest: The others, which can run after those.
        varying: The inputs, and the values of the preparation that follow more than their shapes.
        last_block: The values before and after the last attention block, if one token is then read.
    """

    def __init__(self, steps: Sequence[Step], nodes: nn.ModuleDict, interface: Interface) -> None:
        self.varying = {each.name for each in interface.inputs}
        known, first, rest = {*self.varying}, list[Step](), list[Step]()
        for step in steps:
            node = nodes[step.module]
            if known.issuperset(step.inputs) and next(node.parameters(), None) is None:
                first.append(step)
                known.update(step.outputs)
                if getattr(node, "kind", "") != "Shape" and self.varying & {*step.inputs}:
                    self.varying.update(step.outputs)
            else:
                rest.append(step)
        ends = {*interface.outputs}
        self.last_block, reordered = _last_block(rest, nodes), _freeing(first + rest, ends)
        self.all = _nested(_freeing(steps, ends), self.last_block)
        self.preparation = reordered[: len(first)]
        self.rest = _nested(reordered[len(first) :], self.last_block)

    def __deepcopy__(self, memo: Any) -> "ExecutionOrder":
        return self


def _freeing(steps: Sequence[Step], ends: set[str]) -> tuple[Step, ...]:
    last_reads = {name: number for number, step in enumerate(steps) for name in step.inputs}
    return tuple(
        step._replace(finished=tuple({x for x in step.inputs if last_reads[x] == number} - ends))
        for number, step in enumerate(steps)
    )


def _nested(steps: tuple[Step, ...], block: tuple[str, str] | None) -> tuple[Step, ...]:
    """Gather the steps between the block's first and last value into one."""
    if block is None:
        return steps
    ends = {name: number + 1 for number, step in enumerate(steps) for name in step.outputs}
    start, stop = (ends[name] for name in block)
    whole = Step("last_block", block[:1], block[1:], inner=steps[start:stop])
    return (*steps[:start], whole, *steps[stop:])


def _last_block(steps: Sequence[Step], nodes: nn.ModuleDict) -> tuple[str, str] | None:
    """Return the values before and after the last attention block, if one token is then read.

    The block starts at the shortcut around its softmax, and ends where a Gather picks the token.
    """
    made = {name: number for number, step in enumerate(steps) for name in step.outputs}
    attention, start, found = -1, None, None
    for number, step in enumerate(steps):
        node = nodes[step.module]
        kind, axis = getattr(node, "kind", ""), getattr(node, "options", {}).get("axis")
        if kind == "Softmax":
            attention, start = number, None
        elif kind == "Add" and start is None:
            start = next((x for x in step.inputs if made.get(x, number) < attention), None)
        elif (kind, axis) == ("Gather", 1) and start and made.get(step.inputs[0], -1) > attention:
            found, start = (start, step.inputs[0]), ""
    return found
