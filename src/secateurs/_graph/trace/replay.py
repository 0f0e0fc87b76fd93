"""Replaying a recording, a few nodes at a time, on other inputs and with the current weights."""

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call, rejection
from secateurs._data.heap import trim_heap
from secateurs._data.models import named_tensors
from secateurs._graph.trace.mixtures import find_mixtures, with_live_routing
from secateurs._graph.trace.nodes import Node, Trace, Value, downstream, execute
from secateurs._graph.trace.record import LINEAR_OPERATORS, record
from secateurs._graph.trace.sites import Site, find_layers
from secateurs._graph.trace.tails import Tail, tail_of

Live = dict[Value, Tensor]


@dataclass(frozen=True, eq=False)
class Program:
    """A recording with the weights to replay it on. Its state is a `Live` dictionary of tensors."""

    trace: Trace
    weights: dict[str, Tensor]
    bfloat16: bool = False  # whether products are computed, and their results kept, in that type

    @cached_property
    def layers(self) -> dict[str, list[Site]]:
        return find_layers(self.trace)

    @cached_property
    def tails(self) -> dict[Site, Tail]:
        """Return each site's tail, except where the sum's other side has layers still to run."""
        sites = {site.node: site for each in self.layers.values() for site in each}
        tails = {site: tail_of(self.trace, site.output) for site in sites.values()}

        def is_near(site: Site, total: Node) -> bool:
            return len(sites.keys() & self.trace.nodes[site.node.index + 1 : total.index]) <= 1

        return {s: tail for s, tail in tails.items() if not tail.total or is_near(s, tail.total)}

    def start(self, call: Call) -> Live:
        live = dict(zip(self.trace.inputs, trees.tensors(call.fresh()), strict=True))
        return live | {value: tensor.clone() for value, tensor in self.trace.constants.items()}

    def tensor(self, value: Value, live: Live) -> Tensor:
        if value in self.trace.weights:
            return self.weights[self.trace.weights[value]]
        if value in self.trace.weight_views:
            # The view is made anew each time, so that it follows changes of its weight.
            node = self.trace.makers[value]
            return execute(node, lambda each: self.tensor(each, live))[node.outputs.index(value)]
        return live[value]

    def step(self, node: Node, live: Live) -> None:
        if node.outputs and node.outputs[0] not in self.trace.weight_views:
            # Without its cache, because a repair changes the weights.
            with torch.autocast("cpu", cache_enabled=False) if self.bfloat16 else nullcontext():
                outputs = execute(node, lambda value: self._operand(node, value, live))
            live.update(zip(node.outputs, outputs, strict=True))

    def _operand(self, node: Node, value: Value, live: Live) -> Tensor:
        tensor = self.tensor(value, live)
        if (
            node.name == "conv2d"
            and value is node.args[0]
            and tensor.ndim == 4
            and tensor.is_cpu  # Some of a GPU's kernels, such as group norm, refuse the layout.
            and self._any_layout
        ):
            # This layout is a third faster on a CPU, and keeps a position's channels together.
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    @cached_property
    def _any_layout(self) -> bool:
        return not self.trace.writes_through_views and all(
            node.op.namespace == "aten" and not _needs_layout(node) for node in self.trace.nodes
        )

    def forget(self, node: Node, live: Live) -> None:
        """Drop the tensors that no node after this one needs."""
        for value in node.inputs:
            if self.trace.users[value][-1] is node and value not in self.trace.outputs:
                live.pop(value, None)

    def advance(self, live: Live, start: int, stop: int) -> None:
        for node in self.trace.nodes[start:stop]:
            self.step(node, live)
            self.forget(node, live)

    def missing(self, wanted: Iterable[Value], live: Iterable[Value]) -> list[Node]:
        """Return the nodes that must run to get from the live values to the wanted ones."""
        known, nodes, waiting = {*live, *self.trace.weight_views}, set(), list(wanted)
        while waiting:
            if (value := waiting.pop()) not in known:
                nodes.add(node := self.trace.makers[value])
                known.update(node.outputs)
                waiting += node.inputs
        return sorted(nodes, key=lambda node: node.index)

    def peek(self, wanted: Iterable[Value], live: Live) -> Live:
        """Return the live values and the wanted ones, without changing anything that is live."""
        needed = self.missing(wanted, live)
        if needed and self.trace.writes_through_views:
            # A deep copy keeps the views of one tensor as views.
            ahead = dict(zip(live, copy.deepcopy([*live.values()]), strict=True))
            done = max(
                (self.trace.makers[v].index for v in live if v in self.trace.makers), default=-1
            )
            for node in self.trace.nodes[done + 1 : needed[-1].index + 1]:
                self.step(node, ahead)
            return ahead
        ahead = dict(live)
        for node in needed:
            written = node.inputs[:1] if node.mutates else []
            untouched = {value: ahead[value] for value in written if value in ahead}
            ahead |= {value: tensor.clone() for value, tensor in untouched.items()}
            self.step(node, ahead)
            ahead |= untouched
        return ahead


class Programs:
    """Records a model's program for any batch. Batches that take the same path share one."""

    def __init__(
        self, model: nn.Module, live_routing: bool = False, bfloat16: bool = False
    ) -> None:
        """Use `live_routing` if weights will change. It hides the layers after each router."""
        self._model, self._live_routing, self._bfloat16 = model, live_routing, bfloat16
        self.weights = {name: tensor.detach() for name, tensor in named_tensors(model).items()}
        self._by_shapes: dict[str, Program] = {}
        self._by_path: dict[int, Program] = {}
        self._skip_linear = False

    def __call__(self, call: Call) -> Program:
        trim_heap()
        shapes = call.outline()
        if shapes in self._by_shapes:
            return self._by_shapes[shapes]
        try:
            trace = self._record(call)
        except Exception as error:
            raise rejection(call, error) from error
        if self._live_routing and (mixtures := find_mixtures(trace, find_layers(trace))):
            trace = with_live_routing(trace, mixtures, self._model)
        program = Program(trace, self.weights, self._bfloat16)
        program = self._by_path.setdefault(trace.fingerprint(), program)
        if not _depends_on(trace, trace.inputs):
            self._by_shapes[shapes] = program
        return program

    def _record(self, call: Call) -> Trace:
        """Record a call. Linear layers are skipped for speed, unless they decide the path."""
        trace = record(self._model, call, skip_linear=self._skip_linear)
        linear = [
            value for node in trace.nodes if node.name in LINEAR_OPERATORS for value in node.outputs
        ]
        was_skipped, self._skip_linear = self._skip_linear, not _depends_on(trace, linear)
        return record(self._model, call) if was_skipped and not self._skip_linear else trace


def _needs_layout(node: Node) -> bool:
    is_reshaped = node.op is torch.ops.aten.view.default
    return "strided" in node.name or ("view" in node.name and not is_reshaped)


def _depends_on(trace: Trace, sources: Iterable[Value]) -> bool:
    """Whether the values of these tensors could have changed the path that the model took."""
    reached = downstream(sources, trace.nodes)

    def decides_path(node: Node) -> bool:
        data_shaped = torch.Tag.dynamic_output_shape in node.op.tags or "pack" in node.name
        return data_shaped or not node.outputs or node.op.namespace != "aten"

    read = [value for node in trace.nodes if decides_path(node) for value in node.inputs]
    read += [value for value, _ in trace.escapes]
    return bool(read) and (trace.writes_through_views or not reached.isdisjoint(read))
