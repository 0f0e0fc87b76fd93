"""The operators between a layer and the next nonlinearity: norms, a residual sum, an activation."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from secateurs._graph.rules.operators import IDENTITIES
from secateurs._graph.rules.operators.reshapes import PERMUTATIONS, RESHAPES, axis_order
from secateurs._graph.trace.nodes import Node, Trace, Value
from secateurs._graph.trace.sites import Site, final_users

# These flatten part of their input range, where an error of the layer does no harm.
_ACTIVATIONS = {"relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "mish"}


@dataclass(frozen=True)
class Tail:
    """The affine operators that follow a layer, and the residual sum and activation after them."""

    chain: list[Node]  # each only moves, scales or shifts the result of the one before
    end: Value  # of the chain
    total: Node | None  # the residual sum that follows, if one does
    activation: Node | None  # that follows, and is the only user

    @property
    def skip(self) -> Value | None:
        operands = self.total.inputs if self.total else []
        return next((each for each in operands if each is not self.end), None)


def tail_of(trace: Trace, value: Value) -> Tail:
    chain: list[Node] = []
    total = None
    while node := _only_user(trace, value):
        others = [each for each in node.inputs if each is not value]
        same_shape = node.outputs[0].shape == value.shape
        if not trace.varying.isdisjoint(others):
            is_sum = node.name == "add" and node.named.get("alpha", 1) == 1
            if is_sum and same_shape and others[0].shape == value.shape:
                total = node
            break
        moves = node.name in RESHAPES or node.name in PERMUTATIONS or node.name in IDENTITIES
        if not (moves or (same_shape and _is_affine(node, value))):
            break
        chain.append(node)
        value = node.outputs[0]
    after = _only_user(trace, total.outputs[0] if total else value)
    return Tail(chain, value, total, after if after and after.name in _ACTIVATIONS else None)


def tail_rows(site: Site, tail: Tail, tensor: Tensor, rows: Tensor) -> Tensor:
    """Return some rows of a tensor that has the shape of the tail's end, in the layer's layout."""
    for node in reversed(tail.chain):
        if node.name in PERMUTATIONS:
            tensor = tensor.permute(*np.argsort(axis_order(node)).tolist())
        elif node.outputs[0].shape != node.inputs[0].shape and len(node.inputs) == 1:
            tensor = tensor.reshape(node.inputs[0].shape)
    return site.output_rows(tensor, rows).float()


def _only_user(trace: Trace, value: Value) -> Node | None:
    users = trace.users.get(value, [])
    return users[0] if len(users) == 1 and len(users[0].outputs) == 1 else None


def _is_affine(node: Node, value: Value) -> bool:
    if node.name == "batch_norm":
        return not node.named["training"]
    return node.name in ("mul", "add", "sub", "to") or (
        node.name == "div" and node.args[0] is value
    )


def offset_of(trace: Trace, sites: list[Site]) -> tuple[Value, int] | None:
    """Return the vector that adds a constant to this layer alone, and the sign it is added with.

    That is the layer's bias, or else the running mean of the batch norm that follows it.
    """
    site, nodes = sites[0], {site.node for site in sites}
    vector, sign = site.bias, 1
    if vector is None:
        following = [trace.users.get(each.output, []) for each in sites]
        if any(len(users) != 1 or users[0].name != "batch_norm" for users in following):
            return None
        nodes = {users[0] for users in following}
        means = {None if node.named["training"] else node.named["running_mean"] for node in nodes}
        if len(means) > 1 or site.output_dims != (1,):
            return None
        vector, sign = means.pop(), -1
    if vector is None or vector not in trace.weight_views or len(site.output_dims) != 1:
        return None
    one_each = vector.shape == (site.output.shape[site.output_dims[0]],)
    private = final_users(trace, vector) <= nodes
    return (vector, sign) if one_each and private else None
