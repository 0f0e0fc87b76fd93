"""The Gram matrices of every product's inputs, as the runtime itself computes those."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from secateurs._data.decoders import Passage
from secateurs._data.spool import Spool
from secateurs._fit.moments import Gram
from secateurs._fit.precision import rounded_products
from secateurs._fit.rounding import held_out_damping
from secateurs._fit.weight_types import WeightType, input_errors
from secateurs._progress import Progress
from secateurs._runtimes.stored import Product, StoredWeights

_TOKENS_AT_ONCE = 2048  # Their rows wait on disk, so that each Gram matrix is seldom read.
_HELD_OUT_SHARE = 1 / 8

Place = tuple[str, int | None]  # a matrix's source, and an expert unless all share their inputs


def _on_disk() -> Gram:
    return Gram(may_keep_rows=False, most_bytes=0)


@dataclass
class Inputs:
    """Only the matrices that are being used are in memory."""

    counts: Counter[Place] = field(default_factory=Counter)  # of the rows
    folds: list[dict[Place, Gram]] = field(default_factory=lambda: [{}, {}])  # fitted, held out
    # By source, and by the type to which a kernel rounds its inputs: each column's squared errors.
    rounding: dict[tuple[str, WeightType], Tensor] = field(default_factory=dict)
    _dampings: dict[Place, float] = field(default_factory=dict)

    def experts(self, source: str) -> list[int | None]:
        """List those that have inputs of their own, the busiest first. None stands for all."""
        return [expert for (own, expert), _ in self.counts.most_common() if own == source]

    def rounding_errors(self, source: str, kind: WeightType) -> Tensor | None:
        """Return each input's mean squared error in the kernel of this type of weight."""
        rows = sum(self.counts[source, each] for each in self.experts(source))
        sums = self.rounding.get((source, kind.input_type)) if kind.input_type else None
        return None if sums is None else sums / rows

    def gram(self, place: Place, columns: int) -> tuple[Tensor, float]:
        """Return the mean over the rows, and its damping. Without rows, it is the identity."""
        if not self.counts[place]:
            return torch.eye(columns), 1.0
        fitted, held_out = (
            fold[place].total()[0] if place in fold else torch.zeros(columns, columns)
            for fold in self.folds
        )
        if place not in self._dampings:
            # What a few rows show of a rarely routed expert is mostly chance.
            least = 0.1 * columns / self.counts[place]
            self._dampings[place] = max(held_out_damping(fitted, held_out), least)
        return fitted.add_(held_out).div_(self.counts[place]), self._dampings[place]


def collect_inputs(
    weights: StoredWeights,
    passages: Sequence[Passage],
    types: Iterable[WeightType],
    progress: Progress,
) -> Inputs:
    input_types = {*filter(None, (each.input_type for each in types))}
    found, rows = Inputs(), Spool[list[Tensor | None]]()
    waiting: dict[str, list[int]] = defaultdict(list)

    def keep(product: Product) -> None:
        if product.inputs is not None:
            waiting[product.key].append(len(rows))
            experts = None if product.experts is None else product.experts.clone()
            rows.append([product.inputs.to(torch.float32, copy=True), experts])

    model = weights.watched({x.source for x in weights.matrices.values() if x.source}, keep)
    for is_held_out, some in progress.over([*_chunks(passages)], "Collecting the layers' inputs"):
        for passage in some:
            model.logits(passage.ids.tolist(), {})
        with rounded_products(weights.parameters):
            for source, numbers in waiting.items():
                for expert, own in _by_expert([rows[number] for number in numbers]):
                    gram = found.folds[is_held_out].setdefault((source, expert), _on_disk())
                    gram.add(own[None])
                    gram.strips()  # which writes it
                    found.counts[source, expert] += len(own)
                    for kind in (x for x in input_types if own.shape[1] % x.tile == 0):
                        sums = input_errors(own, kind).square_().sum(0)
                        found.rounding[source, kind] = sums + found.rounding.get((source, kind), 0)
        waiting.clear()
        rows.close()
        rows = Spool()
    return found


def _chunks(passages: Sequence[Passage]) -> Iterator[tuple[bool, list[Passage]]]:
    split = len(passages) - round(_HELD_OUT_SHARE * len(passages))
    for is_held_out, own in ((False, passages[:split]), (True, passages[split:])):
        chunks, tokens = defaultdict(list), 0
        for passage in own:
            chunks[tokens // _TOKENS_AT_ONCE].append(passage)
            tokens += len(passage.ids)
        yield from ((is_held_out, each) for each in chunks.values())


def _by_expert(parts: list[list[Tensor | None]]) -> Iterator[tuple[int | None, Tensor]]:
    rows, experts = ([x for x in column if x is not None] for column in zip(*parts, strict=True))
    if not experts:
        yield None, torch.cat(rows)
        return
    inputs, chosen = torch.cat(rows), torch.cat(experts)
    yield from ((each, inputs[chosen == each]) for each in chosen.unique().tolist())
