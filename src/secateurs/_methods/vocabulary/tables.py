"""Finding a model's token tables, and the output layers that are tied to them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.nodes import Node, Trace, Value
from secateurs._graph.trace.sites import final_users

_LEAST_ROWS = 16


@dataclass(frozen=True)
class TokenTables:
    """Embedding modules with the same number of rows, which look up the ids in some inputs."""

    paths: tuple[str, ...]
    output_layers: tuple[str, ...]
    rows: int
    weights: frozenset[Value]
    products: frozenset[Node]  # of the output layers
    inputs: frozenset[trees.Path]  # the places of the ids in a call


def find_tables(analysis: Analysis) -> TokenTables | str:
    """Return the longest tables that are looked up by an input, or else why there are none."""
    trace, model = analysis.trace, analysis.model
    if any("row_of_token" in module._buffers for module in model.modules()):
        return "its vocabulary has been cut already. For a smaller one, start from the original."
    lookups = [
        node
        for node in trace.nodes
        if node.name == "embedding"
        and node.inputs[0] in trace.parameters
        and node.inputs[1] in trace.varying
        and isinstance(model.get_submodule(node.scope.path), nn.Embedding)
    ]
    direct = [node for node in lookups if _source(trace, node.scope.inputs[0]) in trace.inputs]
    rows = max((node.inputs[0].shape[0] for node in direct), default=0)
    if rows < _LEAST_ROWS:
        return "no nn.Embedding looks up token ids that the model is given."
    weights = {node.inputs[0] for node in direct if node.inputs[0].shape[0] == rows}
    if protected := sorted({trace.weights[each] for each in weights} & analysis.protected):
        return f"its token table '{protected[0]}' is protected."
    lookups = [
        node for node in trace.nodes if node.name == "embedding" and node.inputs[0] in weights
    ]
    others = set[Node]().union(*(final_users(trace, each) for each in weights)) - set(lookups)
    for node in (*lookups, *others):
        kind = nn.Embedding if node in lookups else nn.Linear
        if not isinstance(model.get_submodule(node.scope.path), kind):
            return f"its token table is also read outside a module, at {node.source}."
    tied = {id(model.get_parameter(trace.weights[each])) for each in weights}
    # Those that did not run share the table too.
    users = {p: m for p, m in model.named_modules() if id(m._parameters.get("weight")) in tied}
    sources = {_source(trace, node.scope.inputs[0]) for node in lookups}
    places = [path for path, _ in trees.located(analysis.call)]
    return TokenTables(
        paths=tuple(path for path, each in users.items() if isinstance(each, nn.Embedding)),
        output_layers=tuple(path for path, each in users.items() if isinstance(each, nn.Linear)),
        rows=rows,
        weights=frozenset(weights),
        products=frozenset(others),
        inputs=frozenset(p for p, v in zip(places, trace.inputs, strict=True) if v in sources),
    )


def _source(trace: Trace, ids: Value) -> Value:
    """Follow the ids back through views, copies and casts."""
    while (node := trace.makers.get(ids)) and (
        node.op.is_view or node.name in ("reshape", "clone", "to", "_to_copy", "contiguous")
    ):
        ids = node.inputs[0]
    return ids


def count_tokens(tables: TokenTables, batches: Iterable[Batch]) -> np.ndarray:
    """Count how often each id occurs, leaving out the padding."""
    counts = np.zeros(tables.rows, np.int64)
    for batch in batches:
        for ids in token_ids(tables, batch.call):
            counts += np.bincount(ids.flatten().cpu().numpy(), minlength=tables.rows)
    return counts


def token_ids(tables: TokenTables, call: Call) -> Iterator[Tensor]:
    """Yield each text's ids, without those that an attention mask beside them hides."""
    tensors = dict(trees.located(call))
    for path in tables.inputs & tensors.keys():
        ids, mask = tensors[path], tensors.get((*path[:-1], "attention_mask"))
        is_masked = mask is not None and mask.shape == ids.shape
        masks = (
            mask != 0 if mask is not None and is_masked else torch.ones_like(ids, dtype=torch.bool)
        )
        for row, is_real in zip(torch.atleast_2d(ids), torch.atleast_2d(masks), strict=True):
            yield row[is_real]
