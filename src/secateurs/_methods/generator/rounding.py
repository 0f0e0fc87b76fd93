"""Cutting and rounding a decoder block by block, so that each makes up for those before it.

Two streams of hidden states go through the blocks: the original's, and that of the model as rounded
so far. Each block's last layer is refitted to bring the second back to the first. A layer's error
at a token counts by the gradient at its output there.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secateurs._data.decoders import Passage, matrix_of
from secateurs._data.models import count_parameters, throwaway
from secateurs._data.spool import Spool
from secateurs._fit.decoder.equalization import Link, rescale
from secateurs._fit.decoder.sensitivity import Sensitivity
from secateurs._fit.decoder.stack import Context, Stack, narrowing, watching
from secateurs._fit.moments import Gram
from secateurs._fit.precision import rounded_products
from secateurs._fit.repair.refit import is_for_validation
from secateurs._fit.repair.ridge import Fold, best_fit
from secateurs._fit.rounding import Compensation, compensation, held_out_damping, with_compensation
from secateurs._fit.weight_types import Remainder, Rounded, Scales, WeightType, to_nearest
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.token_tables import KeptVocabulary
from secateurs._methods.generator.decisions import DecoderEdit
from secateurs._process_group import ProcessGroup
from secateurs._progress import Progress
from secateurs._store.workdir import Workdir

_TABLE_ROWS_AT_ONCE = 16384
_MANY_PASSAGES = 8


@dataclass
class RoundedWeights:
    """The finished matrices by name, which move to disk as they add up."""

    refitted: dict[str, Tensor] = field(default_factory=dict)  # of narrowed layers, in float
    vectors: dict[str, Tensor] = field(default_factory=dict)  # the equalized norms and biases
    _stored: Spool[list[Tensor]] = field(default_factory=Spool)
    _places: dict[str, tuple[int, WeightType]] = field(default_factory=dict)

    def add(self, key: str, matrix: Rounded) -> None:
        self._places[key] = len(self._stored), matrix.type
        self._stored.append(matrix.packed())

    def __call__(self, key: str) -> Rounded | None:
        if key not in self._places:
            return None
        place, kind = self._places[key]
        return Rounded.unpacked(kind, self._stored[place])


@dataclass(frozen=True)
class _Streams:
    contexts: Spool[Context]
    original: Spool[Tensor]
    rounded: Spool[Tensor]


@dataclass(frozen=True)
class Rounder:
    stack: Stack
    sensitivity: Sensitivity
    passages: Sequence[Passage]
    workdir: Workdir
    group: ProcessGroup
    progress: Progress

    def __call__(self, edit: DecoderEdit) -> RoundedWeights:
        stack, weights = self.stack, RoundedWeights()
        inside = {
            stack.key(n, name) for n, shape in enumerate(stack.shapes) for name in shape.inputs
        }
        layers = {key: module for module, key in stack.keys.items()}
        self.progress.say("Rounding the token table")
        for key in edit.types.keys() - inside:
            matrix = matrix_of(layers[key])
            weights.add(key, self._outside_the_blocks(key, matrix, edit.types[key], edit.tokens))
        streams = _Streams(Spool(), Spool(), Spool())
        with (
            closing(streams.contexts),
            closing(streams.original),
            closing(streams.rounded),
            rounded_products(count_parameters(stack.model)),
        ):
            self._enter(streams, weights(stack.keys[stack.table]))
            for number in self.progress.over(range(len(stack.blocks)), "Rounding the blocks"):
                with stack.loaded(stack.blocks[number]):
                    self._block(number, edit, streams, weights)
        if edit.tokens:
            kept = torch.tensor(edit.tokens.ids)
            for key in {stack.keys[stack.table], stack.keys[stack.head]} & edit.types.keys():
                whole = weights(key)
                assert whole is not None
                if rest := whole.remainder:
                    rest = rest._replace(rows=torch.searchsorted(kept, rest.rows))
                weights.add(key, replace(whole.rows(kept), remainder=rest))
        return weights

    def _outside_the_blocks(
        self, key: str, matrix: Tensor, kind: WeightType, tokens: KeptVocabulary | None
    ) -> Rounded:
        if key not in self.sensitivity.table_grams:  # An encoder's are not measured.
            return to_nearest(matrix, kind, matrix.new_ones(matrix.shape[1]))
        how = compensation(self.sensitivity.table_grams[key].to(matrix), kind.tile, 0.1)
        parts = [with_compensation(rows, kind, how) for rows in matrix.split(_TABLE_ROWS_AT_ONCE)]
        scales = Scales(*map(torch.cat, zip(*(each.scales for each in parts), strict=True)))
        table = Rounded(kind, torch.cat([each.codes for each in parts]), scales)
        kept, uses = torch.arange(len(matrix)), self.sensitivity.table_uses[key]
        if tokens:  # A kept row is also read in place of dropped ones.
            kept, uses = torch.tensor(tokens.ids), torch.bincount(tokens.rows(len(uses)), uses)
        if not (count := kind.remainder_rows(len(kept))):
            return table
        rows = kept[uses.topk(count).indices].sort().values
        left = with_compensation(matrix[rows] - table.rows(rows).values(), kind, how)
        return replace(table, remainder=Remainder(rows, left))

    def _enter(self, streams: _Streams, table: Rounded | None) -> None:
        weight = self.stack.table.weight
        own = self.passages[self.group.rank :: self.group.size]
        for passage in own:
            hidden, context = self.stack.enter(passage)
            streams.original.append(hidden)
            streams.contexts.append(context)
        exact = weight.data
        try:
            weight.data = table.values().to(exact) if table else exact
            for passage in own:
                streams.rounded.append(self.stack.enter(passage)[0])
        finally:
            weight.data = exact

    def _block(
        self, number: int, edit: DecoderEdit, streams: _Streams, weights: RoundedWeights
    ) -> None:
        original, shape = self.stack.blocks[number], self.stack.shapes[number]
        if number in edit.removed:
            self._advance(streams.original, streams.contexts, number, original)
            return
        block, keys = (
            throwaway(original),
            {name: self.stack.key(number, name) for name in shape.inputs},
        )
        types = {name: edit.types[key] for name, key in keys.items() if key in edit.types}
        links, scales = [*self._links(number, types)], dict[str, Tensor]()
        for link in links:
            rescale(block, link)
            scales |= dict.fromkeys(link.readers, link.column_scales().to(self.stack.device))
        if width := edit.widths.get(number):
            units = sorted(self.sensitivity.orders[number][:width])
            apply_cut(block, narrowing(block, shape, units))
            scales |= {name: x[units] for name, x in scales.items() if name == shape.last}
        for link in links:
            own = block.get_submodule(link.source).named_parameters(link.source)
            path = self.stack.paths[number]
            weights.vectors |= {f"{path}.{name}": x.data for name, x in own if x.ndim == 1}
        was_computed = list[bool]()

        def compute() -> dict[str, Any]:
            was_computed.append(True)
            return self._fit(number, block, types, scales, bool(width), streams)

        stage = f"{edit.key}-block-{number}"
        found: dict[str, Any] = self.workdir.remember(stage, compute, dict, dict)
        for name, packed in found["rounded"].items():
            weights.add(keys[name], Rounded.unpacked(types[name], packed))
            if not was_computed:
                _set_matrix(block, name, Rounded.unpacked(types[name], packed).values())
        for name, refitted in found["refitted"].items():
            weights.refitted[keys[name]] = refitted / scales.get(name, torch.ones(())).cpu()
            if name not in types:
                _set_matrix(block, name, refitted.float())
        if not was_computed:
            self._advance(streams.original, streams.contexts, number, original)
            self._advance(streams.rounded, streams.contexts, number, block)

    def _advance(
        self, states: Spool[Tensor], contexts: Spool[Context], number: int, block: nn.Module
    ) -> None:
        with self.stack.quickly(block):
            for n, context in enumerate(contexts):
                states[n] = context.run(number, block, states[n])

    def _links(self, number: int, types: Mapping[str, WeightType]) -> Iterator[Link]:
        """A matrix that stays in float is written as it is, so it cannot be scaled."""
        in_float = self.stack.shapes[number].inputs.keys() - types.keys()
        links = (Link(*each) for each in self.sensitivity.links[number])
        return (x for x in links if in_float.isdisjoint([x.source, *x.readers]))

    def _fit(
        self,
        number: int,
        block: nn.Module,
        types: Mapping[str, WeightType],
        scales: Mapping[str, Tensor],
        is_narrowed: bool,
        streams: _Streams,
    ) -> dict[str, Any]:
        """Round the block, advance both streams through it, and return what is to be kept."""
        shape, rounded = self.stack.shapes[number], dict[str, Rounded]()
        grams = self._grams(number, [name for name in types if name != shape.last], scales, streams)
        for name in [*grams]:
            fitted, held_out = (each.total()[0] for each in grams.pop(name))
            how = _compensation(fitted, held_out, types[name])
            rounded[name] = with_compensation(
                matrix_of(block.get_submodule(name)), types[name], how
            )
            _set_matrix(block, name, rounded[name].values())
        refitted = {}
        if shape.last and (shape.last in types or is_narrowed):
            matrix, last = self._fit_last(number, block, types.get(shape.last), streams)
            rounded |= {shape.last: last} if last else {}
            refitted = {shape.last: matrix.cpu()} if is_narrowed else {}
        else:
            self._advance(streams.rounded, streams.contexts, number, block)
        return {"rounded": {name: x.packed() for name, x in rounded.items()}, "refitted": refitted}

    def _grams(
        self, number: int, names: list[str], scales: Mapping[str, Tensor], streams: _Streams
    ) -> dict[str, list[Gram]]:
        """Collect these layers' inputs, in two folds, while the original's stream advances."""
        block = self.stack.blocks[number]
        grams = {name: [Gram(may_keep_rows=False) for _ in range(2)] for name in names}
        passages = {name: enumerate(self._row_weights(number, name)) for name in names}

        def add(name: str, inputs: Tensor, _: Tensor) -> None:
            rows, (n, weights) = inputs.flatten(0, -2), next(passages[name])
            # A token on a knife's edge may have gone to another expert when it was weighed.
            weights = F.pad(weights, (0, len(rows) - len(weights))).to(rows)
            rows = rows * weights.sqrt()[:, None] / scales.get(name, 1)
            is_held_out = self._is_held_out(n, len(rows))
            for fold, own in zip(grams[name], (~is_held_out, is_held_out), strict=True):
                fold.add(rows[own][None])

        with watching({name: block.get_submodule(name) for name in grams}, add):
            self._advance(streams.original, streams.contexts, number, block)
        self.group.average([x for folds in grams.values() for each in folds for x in each.strips()])
        return grams

    def _row_weights(self, number: int, name: str) -> list[Tensor]:
        """Return those of this process's passages. Their mean over all passages is 1."""
        weights, counts = self.sensitivity.row_weights[self.stack.key(number, name)]
        weights = weights / weights.mean() if weights.any() else torch.ones_like(weights)
        return [*weights.split(counts)[self.group.rank :: self.group.size]]

    def _is_held_out(self, passage: int, tokens: int) -> Tensor:
        """A text's tokens are alike, so whole texts are held out, unless there are too few."""
        has_many = len(self.passages) >= _MANY_PASSAGES * self.group.size
        return is_for_validation(torch.arange(tokens) // (tokens if has_many else 16) + passage)

    def _fit_last(
        self, number: int, block: nn.Module, kind: WeightType | None, streams: _Streams
    ) -> tuple[Tensor, Rounded | None]:
        name = self.stack.shapes[number].last
        assert name is not None
        before = matrix_of(layer := block.get_submodule(name))
        folds = [Fold(Gram(may_keep_rows=False)) for _ in range(2)]
        with closing(Spool[Tensor]()) as inputs:
            with watching({name: layer}, lambda _, x, __: inputs.append(x)):
                self._advance(streams.rounded, streams.contexts, number, block)
            for n, weight in enumerate(self._row_weights(number, name)):
                x, errors = inputs[n], streams.original[n] - streams.rounded[n]
                is_held_out = self._is_held_out(n, len(weight))
                for fold, rows in zip(folds, (~is_held_out, is_held_out), strict=True):
                    fold.add(x[:, rows], errors[:, rows], weight[rows].to(x))
            self.group.average(
                [x for f in folds for x in (*f.gram.strips(), f.cross) if x is not None]
            )
            fit = best_fit(folds[0], folds[1], with_offset=False)
            matrix = before + fit.change[0, :-1].T if fit else before
            del fit
            rounded = None
            if kind:
                fitted, held_out = (folds.pop(0).gram.total()[0, :-1, :-1] for _ in range(2))
                rounded = with_compensation(matrix, kind, _compensation(fitted, held_out, kind))
            change = (rounded.values() if rounded else matrix) - before
            for n, x in enumerate(inputs):
                streams.rounded[n] = streams.rounded[n] + x @ change.T
        return matrix, rounded


def _compensation(fitted: Tensor, held_out: Tensor, kind: WeightType) -> Compensation:
    damping = held_out_damping(fitted, held_out)
    return compensation(fitted.add_(held_out), kind.tile, damping)


def _set_matrix(block: nn.Module, name: str, matrix: Tensor) -> None:
    """The layer's weight is replaced and not overwritten, since it is shared with the original."""
    layer: Any = block.get_submodule(name)
    layer.weight.data = torch.empty_like(layer.weight.data)
    matrix_of(layer).copy_(matrix)
