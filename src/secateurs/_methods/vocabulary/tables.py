"""Finding a model's token tables, and the output layers that predict their tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._data.models import named_tensors
from secateurs._errors import option
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.nodes import Node, Trace, Value, downstream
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
    users |= (heads := _untied_output_layers(analysis, users, rows))
    own = {id(x) for each in users.values() for x in each.parameters(recurse=False)}
    names = {name for name, tensor in named_tensors(model).items() if id(tensor) in own}
    if protected := sorted(names & analysis.protected):
        return f"its weight '{protected[0]}', which has a row for each token, is protected."
    for value, name in trace.weights.items() if analysis.uniform else ():
        if rows in value.shape and name not in names and not _feeds_a_layer(analysis, value):
            return (
                f"'{name}' has an entry for each token, and belongs to no nn.Linear that could be "
                f"renumbered. Without {option('uniform', True)}, the tokens keep their ids."
            )
    for key in analysis.layers.keys() & {f"{path}.weight" for path in heads}:
        weights.add(trace.weights_by_name[key])
        others.update(site.node for site in analysis.layers[key])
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


def _untied_output_layers(
    analysis: Analysis, tied: dict[str, nn.Module], rows: int
) -> dict[str, nn.Module]:
    """Find the last linear layers that give a logit for each token."""
    if any(each.get_parameter("weight").shape[1] == rows for each in tied.values()):
        return {}  # The hidden states are as wide.
    values = analysis.trace.weights_by_name
    return {
        path: module
        for path, module in analysis.model.named_modules()
        if isinstance(module, nn.Linear) and module.out_features == rows and path not in tied
        if "weight" in module._parameters
        if not ((value := values.get(f"{path}.weight")) and _feeds_a_layer(analysis, value))
    }


def _feeds_a_layer(analysis: Analysis, weight: Value) -> bool:
    reached = downstream([weight], analysis.trace.nodes)
    return any(site.input in reached for sites in analysis.layers.values() for site in sites)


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
