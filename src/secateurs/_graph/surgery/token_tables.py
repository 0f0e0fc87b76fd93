"""Removing rows from token tables, and from the output layers that predict their tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from secateurs._data.models import all_names
from secateurs._graph.surgery.factored import Factored
from secateurs._graph.surgery.reductions import Kept, submodule, whole_numbers

_BELOW_THE_LEAST = 10.0  # A dropped token's logit is so far below every kept one's.


@dataclass(frozen=True)
class KeptVocabulary:
    """The tokens whose rows stay in the embedding tables and the output layers.

    Unless `renumbered`, the model still takes the original ids, and its logits keep their width.
    """

    method: ClassVar[str] = "vocabulary"

    tables: tuple[str, ...]  # the paths of the embedding modules
    output_layers: tuple[str, ...]
    ids: tuple[int, ...]  # the tokens that stay, in ascending order
    renumbered: bool = False
    # For each original id, the kept token that is read in its place. It is saved with the weights.
    substitutes: Tensor | None = field(default=None, compare=False)
    is_to_be_renumbered: bool = field(default=False, compare=False)

    @property
    def fits_config(self) -> bool:
        return self.renumbered or self.is_to_be_renumbered

    def rows(self, count: int) -> Tensor:
        """Return the new row of each of `count` original ids."""
        rows = torch.zeros(count, dtype=torch.long)
        rows[list(self.ids)] = torch.arange(len(self.ids))
        return rows if self.substitutes is None else rows[self.substitutes]

    def apply(self, model: nn.Module) -> Kept:
        tables: list[Any] = [submodule(model, path) for path in self.tables]
        layers: list[Any] = [submodule(model, path) for path in self.output_layers]
        layers = [each.second if isinstance(each, Factored) else each for each in layers]
        count, device = len(tables[0].weight), tables[0].weight.device
        rows, ids = self.rows(count).to(device), torch.tensor(self.ids, device=device)
        sliced = {id(x): x for each in (*tables, *layers) for x in each.parameters(recurse=False)}
        for tensor in sliced.values():
            tensor.data = tensor.data[ids]
        for table in tables:
            table.num_embeddings = len(ids)
            if table.padding_idx is not None:
                table.padding_idx = int(rows[table.padding_idx])
        for layer in layers:
            layer.out_features = len(ids)
        if self.renumbered:
            _renumber_configs(model, rows, len(ids))
        else:
            for table in tables:
                _map_ids(table, rows)
            for layer in layers:
                _spread_logits(layer, ids, count)
        return {name: {0: [*self.ids]} for name, x in all_names(model).items() if id(x) in sliced}

    def to_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        ids = whole_numbers(content["ids"])
        if not ids or any(a >= b for a, b in pairwise(ids)):
            raise ValueError("the kept tokens are not an ascending list")
        tables, layers = (tuple(map(str, content[key])) for key in ("tables", "output_layers"))
        return cls(tables, layers, ids, bool(content["renumbered"]))


def renumber(model: nn.Module, kept: KeptVocabulary, rows: Tensor) -> None:
    """Turn a model that takes the original ids into the one that `renumbered` describes."""
    for module in (submodule(model, path) for path in (*kept.tables, *kept.output_layers)):
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [k for k, x in hooks.items() if x in (_as_rows, _with_dropped_tokens)]:
                del hooks[key]
        for name in ("row_of_token", "column_of_token"):
            module._buffers.pop(name, None)
    _renumber_configs(model, rows, len(kept.ids))


def _map_ids(table: nn.Module, rows: Tensor) -> None:
    table.register_forward_pre_hook(_as_rows, with_kwargs=True)
    # Beside a small table, this map is a good part of the file.
    is_short = len(table.get_parameter("weight")) <= 2**15
    table.register_buffer("row_of_token", rows.to(torch.int16 if is_short else torch.int32))


def _as_rows(table: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    def rows(ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, table.row_of_token[:, None])[..., 0].long()

    if args:
        return (rows(args[0]), *args[1:]), kwargs
    first = next(iter(kwargs))
    return args, kwargs | {first: rows(kwargs[first])}


def _spread_logits(layer: nn.Module, ids: Tensor, count: int) -> None:
    # The column after the kept ones holds the floor.
    columns = ids.new_full((count,), len(ids))
    columns[ids] = torch.arange(len(ids), device=ids.device)
    layer.register_forward_hook(_with_dropped_tokens, prepend=True)
    layer.register_buffer("column_of_token", columns.int(), persistent=False)


def _with_dropped_tokens(layer: Any, args: Any, logits: Tensor) -> Tensor:
    floor = logits.detach().amin(-1, keepdim=True) - _BELOW_THE_LEAST
    return torch.cat([logits, floor], -1).index_select(-1, layer.column_of_token)


def _renumber_configs(model: nn.Module, rows: Tensor, count: int) -> None:
    """Set the vocabulary's size, and the special tokens' ids, wherever Hugging Face keeps them."""
    configs = [
        vars(m).get(name) for m in model.modules() for name in ("config", "generation_config")
    ]
    others = [each for each in model.modules() if not isinstance(each, nn.Embedding)]
    for holder in {id(each): each for each in (*configs, *others) if each is not None}.values():
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            is_id = name.endswith(("_token_id", "suppress_tokens")) or name == "padding_idx"
            if name == "vocab_size" and value == len(rows):
                vars(holder)[name] = count
            elif is_id and type(value) in (int, list):
                ids = value if isinstance(value, list) else [value]
                if ids and all(0 <= each < len(rows) for each in ids):
                    vars(holder)[name] = rows[value].tolist()
