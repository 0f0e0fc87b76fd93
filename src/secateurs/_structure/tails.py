"""What follows a layer before anything bends its output: a norm, a scale, a residual sum."""

from dataclasses import dataclass

from secateurs._structure.rules import IDENTITIES
from secateurs._structure.rules.reshapes import PERMUTATIONS, RESHAPES
from secateurs._structure.sites import Site, final_users
from secateurs._structure.trace import Node, Trace, Value


@dataclass(frozen=True)
class Tail:
    chain: list[Node]  # each only moves, scales or shifts the result of the one before
    total: Node  # the residual sum
    branch: Value
    skip: Value


def residual_tail(trace: Trace, value: Value) -> Tail | None:
    chain: list[Node] = []
    while len(users := trace.users.get(value, [])) == 1 and len(users[0].outputs) == 1:
        node = users[0]
        others = [each for each in node.inputs if each is not value]
        same_shape = node.outputs[0].shape == value.shape
        if not trace.varying.isdisjoint(others):
            is_sum = node.name == "add" and node.named.get("alpha", 1) == 1
            fits = same_shape and others[0].shape == value.shape
            return Tail(chain, node, value, others[0]) if is_sum and fits else None
        moves = node.name in RESHAPES or node.name in PERMUTATIONS or node.name in IDENTITIES
        if not (moves or (same_shape and _is_affine(node, value))):
            return None
        chain.append(node)
        value = node.outputs[0]
    return None


def _is_affine(node: Node, value: Value) -> bool:
    if node.name == "batch_norm":
        return not node.named["training"]
    return node.name in ("mul", "add", "sub", "to") or (
        node.name == "div" and node.args[0] is value
    )


def offset_of(trace: Trace, sites: list[Site]) -> tuple[Value, int] | None:
    """A vector, the layer's alone, through which a constant can be added to it, and its sign."""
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
