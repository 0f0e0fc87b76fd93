"""Running both models on a batch, and pairing their outputs."""

from collections import defaultdict

import torch
from torch import Tensor

from secateurs._audit.outputs.alignment import (
    ByName,
    OutputPair,
    lists_examples,
    named_outputs,
    pair_batched,
    pair_listed,
    varying_axis,
)
from secateurs._audit.outputs.tasks import PairedOutputs
from secateurs._data.batches import Batch
from secateurs._data.calls import Predictor
from secateurs._errors import SecateursError, option

CHUNK = 2**19  # entries at once: a language model's logits are too large to copy whole
POOLED = "sentence_embedding"  # from an embedder's own pooling and Dense layers


def main_of(outputs: list[Tensor]) -> tuple[Tensor, str]:
    """The main output and its name."""
    names = getattr(outputs, "names", None) or [str(n) for n in range(len(outputs))]
    name = main_name(named := dict(zip(names, outputs, strict=True)), {})
    return torch.atleast_1d(named[name]), name


def main_name(outputs: ByName, other: ByName) -> str:
    """The logits, or the pooled embedding, or else the first output that holds floats.

    If the other model returns token vectors and does not pool them, those are compared.
    """
    pools = POOLED in other or all(each.ndim != 3 for each in other.values())

    def precedence(name: str) -> tuple[bool, ...]:
        is_scalar, is_integer = not outputs[name].ndim, not outputs[name].is_floating_point()
        return is_scalar, name != "logits", (name == POOLED) != pools, is_integer

    return min(outputs, key=precedence)


class Pairing:
    """Runs both models on batches, and keeps the totals that need no knowledge of the task."""

    def __init__(self, original: Predictor, candidate: Predictor) -> None:
        self.predictors = original, candidate
        self._errors: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        # One batch may hide how the outputs are laid out, so what earlier ones showed is kept.
        self._is_list = False
        self._item_axis: int | None = None
        self.examples = 0
        # Examples with NaN or infinity: in the original's outputs, and in the candidate's alone.
        self.nan_examples = [0, 0]
        self.nan_outputs: set[str] = set()  # in which the candidate alone has those
        self.unpaired: set[str] = set()  # outputs for which the candidate has none of that shape

    @property
    def output_error(self) -> float | None:
        """The root mean square change of the float outputs, each relative to its own size."""
        shares = [(part / whole).item() for part, whole in self._errors.values() if whole]
        return (sum(shares) / len(shares)) ** 0.5 if shares else None

    def __call__(self, batch: Batch) -> PairedOutputs:
        self.examples += batch.size
        before, after = (named_outputs(run(batch.call)) for run in self.predictors)
        before, after = _with_pooled_name(before, after), _with_pooled_name(after, before)
        pairs = self._pair_as_list(before, after, batch.size)
        main = min(pairs, key=lambda pair: not pair.original.is_floating_point(), default=None)
        if main is None:
            pairs = self._pair_as_batch(before, after, batch.size)
            main = next((pair for pair in pairs if pair.name == main_name(before, after)), None)
        if main is None or main.original.is_floating_point() != main.candidate.is_floating_point():
            old, new = before[main_name(before, after)], after[main_name(after, before)]
            raise SecateursError(
                f"The two models' outputs cannot be paired: the original returned {old.dtype} "
                f"{list(old.shape)} and the candidate {new.dtype} {list(new.shape)}. Choose the "
                f"outputs with forward=, or pass a function as {option('metric')}."
            )
        self._add_totals(pairs)
        old, new = main.original, main.candidate
        is_ragged = main.is_set and (self._is_list or self._item_axis is not None)
        if main.is_set and not is_ragged:
            # It only looks like a ranking, so labels may still refer to its rows in their order.
            old, new = before[main.name], _counterparts(before, after)[main.name]
        if old.is_floating_point() and not (old.sum() + new.sum()).isfinite():
            old, new = (each.nan_to_num(0, 0, -torch.inf) for each in (old, new))
        return PairedOutputs(batch, old, new, main.name, tuple(pairs), is_ragged)

    def _pair_as_list(self, before: ByName, after: ByName, size: int) -> list[OutputPair]:
        """The pairs if the outputs are a list with an entry for each example, and else none."""
        if not lists_examples([*before], size):
            return []
        # A tuple of outputs can have as many entries as the batch has examples.
        is_batched = len(torch.atleast_1d(before[main_name(before, after)])) == size
        if is_batched and not self._is_list:
            return []
        if before.keys().isdisjoint(after) or not lists_examples([*before, *after], size):
            if len(before) != len(after):
                return []
            after = dict(zip(before, after.values(), strict=True))
        self._is_list = True
        return pair_listed(before, after, size)

    def _pair_as_batch(self, before: ByName, after: ByName, size: int) -> list[OutputPair]:
        main, counterparts = main_name(before, after), _counterparts(before, after)
        # A scalar beside other outputs is a loss or a statistic of the batch, not a prediction.
        wanted = [name for name, output in before.items() if output.ndim or name == main]
        old, new = (
            {name: torch.atleast_1d(side[name]) for name in wanted if name in counterparts}
            for side in (before, counterparts)
        )
        axes = (varying_axis(old[name], new[name]) for name in old)
        self._item_axis = next((axis for axis in axes if axis is not None), self._item_axis)
        pairs = pair_batched(old, new, size, self._item_axis)
        self.unpaired |= {*wanted} - {pair.name for pair in pairs}
        return pairs

    def _add_totals(self, pairs: list[OutputPair]) -> None:
        was_bad: set[int] = set()
        is_bad: set[int] = set()
        for pair in pairs:
            old, new = pair.original, pair.candidate
            if not (old.is_floating_point() and old.numel()):
                continue
            self._errors[pair.name] += _squared_error(old, new)
            if not (old.sum() + new.sum()).isfinite():
                # Minus infinity is how a model masks a class.
                before, after = (~(t < torch.inf).reshape(len(t), -1).all(1) for t in (old, new))
                was_bad.update(pair.examples[before].tolist())
                is_bad.update(pair.examples[after & ~before].tolist())
                if (after & ~before).any():
                    self.nan_outputs.add(pair.name)
        self.nan_examples[0] += len(was_bad)
        self.nan_examples[1] += len(is_bad)


def _squared_error(original: Tensor, candidate: Tensor) -> Tensor:
    """Sum the squares of the difference and of the original, where the original is finite."""
    sums = torch.zeros(2, dtype=torch.float64)
    for old, new in zip(*(t.flatten().split(CHUNK) for t in (original, candidate)), strict=True):
        old, new = old.float(), new.float()
        if not old.sum().isfinite():
            old, new = old[old.isfinite()], new[old.isfinite()]
        sums += torch.stack([(new - old).square_().sum(), old.square().sum()])
    return sums


def _with_pooled_name(outputs: ByName, other: ByName) -> ByName:
    """Outputs that have lost their names take those of an embedder with the same shapes."""
    shapes = [[each.shape for each in side.values()] for side in (outputs, other)]
    is_unnamed = POOLED in other and outputs.keys().isdisjoint(other) and shapes[0] == shapes[1]
    return dict(zip(other, outputs.values(), strict=True)) if is_unnamed else outputs


def _counterparts(original: ByName, candidate: ByName) -> ByName:
    """The candidate's outputs, under the names of the original's that they correspond to."""
    main, own_main = main_name(original, candidate), main_name(candidate, original)
    in_order = len(original) == len(candidate) and original.keys() != candidate.keys()
    if in_order and [*original].index(main) == [*candidate].index(own_main):
        return dict(zip(original, candidate.values(), strict=True))
    if original.keys() == candidate.keys():
        return candidate
    # With outputs missing, positions no longer correspond, and only keys do.
    by_key = {name: output for name, output in candidate.items() if not name.isdecimal()}
    return by_key | {main: candidate[own_main]}
