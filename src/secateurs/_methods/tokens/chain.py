"""Finding, in a recording, a chain of attention blocks over tokens, and what is read after it."""

import math
from dataclasses import dataclass
from itertools import pairwise

from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.token_reduction import is_reduced
from secateurs._graph.trace.nodes import Node, Scope, Trace, Value

_LEAST_TOKENS, _MOST_LEADING_TOKENS = 4, 8
_ROW_BY_ROW = {"layer_norm", "rms_norm", "dropout", "linear", "clone", "contiguous", "alias", "to"}


@dataclass(frozen=True)
class Chain:
    blocks: list[Scope]
    tokens: int
    leading: int  # the tokens, such as [CLS], that stand for no part of the input
    read: int  # the leading rows of the last block's output that matter, or 0 for all
    is_text: bool

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(block.path for block in self.blocks)


def find_chain(analysis: Analysis) -> Chain | str:
    """Return the chain with the most work, or else why there is none."""
    trace, runs = analysis.trace, list[list[Scope]]()
    if any(map(is_reduced, analysis.model.modules())):
        return "its tokens have been reduced already. For fewer, start from the original."
    for scope in (each for each in trace.scopes if _is_block(trace, each)):
        follows = (run for run in runs if run[-1].outputs[0] is scope.inputs[0])
        if run := next((each for each in follows if each[-1].parent is scope.parent), None):
            run.append(scope)
        else:
            runs.append([scope])
    if not runs:
        return "it has no blocks with attention that take and return (examples, tokens, channels)."
    blocks = max(runs, key=lambda run: len(run) * run[0].inputs[0].bytes)
    if len({block.path for block in blocks}) < len(blocks):
        return "it runs one block several times."
    tokens, last = blocks[0].inputs[0].shape[1], blocks[-1].outputs[0]
    if any(_is_read_elsewhere(trace, *pair) for pair in pairwise(blocks)):
        return "its outputs need every token of the blocks before the last."
    read = _rows_read(trace, last)
    if read > min(_MOST_LEADING_TOKENS, tokens - 1):
        read = 0
    is_text = any(x.name == "embedding" and x.outputs[0] in trace.varying for x in trace.nodes)
    if not read and (is_text or not _has_pooled_output(trace, last)):
        return "its outputs need every token."
    extra = tokens - math.isqrt(tokens) ** 2
    return Chain(blocks, tokens, max(read, extra * (extra <= _MOST_LEADING_TOKENS)), read, is_text)


def _is_block(trace: Trace, scope: Scope) -> bool:
    """Whether it has one attention, and then adds something to its own input."""
    if not (scope.parent and scope.inputs and scope.outputs):
        return False
    x, nodes = scope.inputs[0], trace.nodes[scope.start : scope.end]
    if x.ndim != 3 or x.shape != scope.outputs[0].shape or x.shape[1] < _LEAST_TOKENS:
        return False
    attentions = [node for node in nodes if is_attention(node, x.shape[1])]
    sums = [node for node in trace.users.get(x, ()) if node.name == "add"]
    return len(attentions) == 1 and any(attentions[0].index < n.index < scope.end for n in sums)


def is_attention(node: Node, tokens: int) -> bool:
    if node.name == "scaled_dot_product_attention":
        return all(each.ndim == 4 and each.shape[2] == tokens for each in node.inputs[:2])
    return node.name == "softmax" and node.inputs[0].shape[-2:] == (tokens, tokens)


def _is_read_elsewhere(trace: Trace, block: Scope, following: Scope) -> bool:
    value = block.outputs[0]
    others = (
        node for node in trace.users[value] if not following.start <= node.index < following.end
    )
    return value in trace.outputs or any(node in trace.needed for node in others)


def _rows_read(trace: Trace, value: Value) -> int:
    """Return how many of the first rows of (examples, tokens, channels) have any effect."""
    tokens = value.shape[1]
    if value in trace.outputs:
        return tokens
    rows = 0
    for node in filter(trace.needed.__contains__, trace.users.get(value, ())):
        is_on_tokens = node.name in ("select", "slice") and node.named["dim"] % 3 == 1
        if is_on_tokens and node.name == "select":
            rows = max(rows, node.named["index"] % tokens + 1)
        elif is_on_tokens and 0 <= (node.named["end"] or tokens) < tokens:
            rows = max(rows, node.named["end"])
        elif node.name in (*_ROW_BY_ROW, "slice") and node.outputs[0].shape[:2] == value.shape[:2]:
            rows = max(rows, _rows_read(trace, node.outputs[0]))
        else:
            return tokens
    return rows


def _has_pooled_output(trace: Trace, tokens: Value) -> bool:
    """Whether some output that follows from the tokens is one vector or number for each example."""
    reached = {tokens}
    for node in trace.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return any(each in reached and each.ndim <= 2 for each in trace.outputs)
