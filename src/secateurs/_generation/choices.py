"""Choosing each matrix's type, each block's width, the blocks and the vocabulary, for a budget."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from secateurs._allocate.knapsack import knapsack
from secateurs._costs.budget import MACS, PARAMS, SIZE, TIME
from secateurs._data.decoders import matrix_of
from secateurs._fit.weight_types import WeightType
from secateurs._generation.sensitivity import Sensitivity
from secateurs._generation.stack import Stack
from secateurs._graph.surgery.token_tables import KeptVocabulary
from secateurs._store.fingerprint import fingerprint

LOSS = "loss"
COSTS = LOSS, SIZE, TIME, PARAMS, MACS
# Measured divergences of cuts are about so many times the predicted, as in the main search.
_CUT_ERROR = 2.5


@dataclass(frozen=True)
class Choice:
    types: Mapping[str, WeightType] = field(
        default_factory=dict
    )  # The other weights stay in float.
    widths: Mapping[int, int] = field(default_factory=dict)  # of the narrowed blocks
    removed: frozenset[int] = frozenset()
    tokens: KeptVocabulary | None = None
    costs: np.ndarray = field(default_factory=lambda: np.zeros(len(COSTS)))  # as predicted

    def __add__(self, other: "Choice") -> "Choice":
        return Choice(
            {**self.types, **other.types},
            {**self.widths, **other.widths},
            self.removed | other.removed,
            self.tokens or other.tokens,
            self.costs + other.costs,
        )

    def cost(self, name: str) -> float:
        return float(self.costs[COSTS.index(name)])

    @property
    def key(self) -> str:
        types = sorted((key, kind.name) for key, kind in self.types.items())
        tokens = self.tokens and len(self.tokens.ids)
        return fingerprint([types, sorted(self.widths.items()), self.removed, tokens])[:12]


@dataclass(frozen=True)
class Allowed:
    """What the format, the methods and the user permit."""

    types: Sequence[WeightType]
    float_type: WeightType
    protected: set[str]
    uneven_widths: bool
    removes_blocks: bool
    vocabularies: Sequence[tuple[KeptVocabulary, float]] = ()  # each with its loss


@dataclass(frozen=True)
class _Group:
    """Options of which one is taken."""

    options: list[Choice]
    block: int | None = None


class TypeAllocator:
    def __init__(
        self, stack: Stack, sensitivity: Sensitivity, allowed: Allowed, times: Mapping[str, float]
    ) -> None:
        """`times` holds the milliseconds that one weight of each type adds to a token."""
        self._stack, self._found, self._allowed, self._times = stack, sensitivity, allowed, times
        self._shapes = {key: matrix_of(module).shape for module, key in stack.keys.items()}
        self._per_token = per_token_keys(stack)
        self._groups = [*self._in_blocks(), *self._outside_blocks()]

    @property
    def whole(self) -> Choice:
        """The unchanged model."""
        return sum((self._matrix(key, None) for key in self._shapes), Choice())

    @property
    def smallest_uncut(self) -> Choice:
        uncut = ([x for x in each.options if not (x.widths or x.tokens)] for each in self._groups)
        return sum((min(options, key=lambda x: x.cost(SIZE)) for options in uncut), Choice())

    def best(self, objective: str, limits: Mapping[str, float]) -> Choice | None:
        """Return the choice with the least of one cost, within limits on others."""
        blocks = [n for n in self._found.removal_losses if n and self._may_remove(n)]
        blocks.sort(key=self._found.removal_losses.__getitem__)
        best: Choice | None = None
        for count in range(len(blocks) // 2 + 1):
            removed = frozenset(blocks[:count])
            costs = np.zeros(len(COSTS))
            costs[0] = _CUT_ERROR * sum(self._found.removal_losses[n] for n in removed)
            if costs[0] > (
                best.cost(LOSS) if best and objective == LOSS else limits.get(LOSS, np.inf)
            ):
                break
            found = self._without(Choice(removed=removed, costs=costs), objective, limits)
            if best and (found is None or found.cost(objective) >= best.cost(objective)):
                break
            best = found
        return best

    def cheapest(self, name: str) -> Choice:
        found = self.best(name, {})
        assert found is not None
        return found

    def _without(self, start: Choice, objective: str, limits: Mapping[str, float]) -> Choice | None:
        groups = [each for each in self._groups if each.block not in start.removed]
        if self._allowed.uneven_widths:
            return _solved(start, [each.options for each in groups], objective, limits)
        best: Choice | None = None
        widths = {width for g in groups for x in g.options for width in x.widths.values()}
        for width in [None, *sorted(widths, reverse=True)]:
            options = [_at_width(each.options, width) for each in groups]
            found = _solved(start, options, objective, limits)
            if best and (found is None or found.cost(objective) >= best.cost(objective)):
                break
            best = found
        return best

    def _may_remove(self, number: int) -> bool:
        keys = [self._stack.key(number, name) for name in self._stack.shapes[number].inputs]
        return (
            self._allowed.removes_blocks and bool(keys) and self._allowed.protected.isdisjoint(keys)
        )

    def _types(self, key: str) -> list[WeightType | None]:
        known = {} if key in self._allowed.protected else self._found.losses.get(key, {})
        return [*(each for each in self._allowed.types if each.name in known), None]

    def _matrix(self, key: str, kind: WeightType | None, share: float = 1) -> Choice:
        count, stored = share * self._shapes[key].numel(), kind or self._allowed.float_type
        loss = share * self._found.losses.get(key, {}).get(stored.name, 0)
        macs = count * (key in self._per_token)
        costs = [loss, count * stored.bits / 8, macs * self._times.get(stored.name, 0), count, macs]
        return Choice({key: kind} if kind else {}, costs=np.array(costs))

    def _in_blocks(self) -> Iterator[_Group]:
        for number, shape in enumerate(self._stack.shapes):
            keys = {name: self._stack.key(number, name) for name in shape.inputs}
            joint = [keys[name] for name in (*shape.producers, shape.last or "") if name in keys]
            if number not in self._found.orders or self._allowed.protected.intersection(joint):
                joint = []
            for key in (each for each in keys.values() if each not in joint):
                yield _Group([self._matrix(key, kind) for kind in self._types(key)], number)
            if joint:
                yield _Group([*self._feed_forward(number, joint[:-1], joint[-1])], number)

    def _feed_forward(self, number: int, producers: list[str], last: str) -> Iterator[Choice]:
        whole = self._shapes[last][1]
        for width, loss in self._found.width_losses[number].items():
            share, costs = width / whole, np.zeros(len(COSTS))
            costs[0] = _CUT_ERROR * loss
            start = Choice(widths={number: width} if width < whole else {}, costs=costs)
            lasts = [
                self._matrix(last, x, share)
                for x in self._types(last)
                if not x or width % x.tile == 0
            ]
            firsts = [
                sum((self._matrix(key, kind, share) for key in producers), start)
                for kind in self._types(producers[0])
            ]
            yield from (a + b for a, b in product(firsts, lasts))

    def _outside_blocks(self) -> Iterator[_Group]:
        stack, allowed = self._stack, self._allowed
        tables = [*dict.fromkeys([stack.keys[stack.table], stack.keys[stack.head]])]
        inside = {
            stack.key(n, name) for n, shape in enumerate(stack.shapes) for name in shape.inputs
        }
        starts = [(Choice(), 1.0)]
        for kept, loss in allowed.vocabularies:
            costs = np.array([loss, 0, 0, 0, 0])
            starts.append(
                (Choice(tokens=kept, costs=costs), len(kept.ids) / self._shapes[tables[0]][0])
            )
        yield _Group(
            [
                sum(
                    (
                        self._matrix(key, kind, share)
                        for key, kind in zip(tables, kinds, strict=True)
                    ),
                    start,
                )
                for start, share in starts
                for kinds in product(*map(self._types, tables))
            ]
        )
        # An encoder runs once, and its losses are not measured, so it keeps 8 bits.
        for key in (each for each in self._shapes if each not in inside and each not in tables):
            fits = (x for x in allowed.types if x.bits >= 8 and self._shapes[key][1] % x.tile == 0)
            yield _Group(
                [self._matrix(key, None if key in allowed.protected else next(fits, None))]
            )


def per_token_keys(stack: Stack) -> set[str]:
    """Return the weights that are multiplied for each new token."""
    names = (
        (n, name)
        for n, shape in enumerate(stack.shapes)
        for name in shape.inputs.keys() - shape.once
    )
    return {stack.key(*each) for each in names} | {stack.keys[stack.head]}


def _at_width(options: list[Choice], width: int | None) -> list[Choice]:
    """Keep the options of one width, if these are a block's feed-forward layers."""
    if not any(each.widths for each in options):
        return options
    return [x for x in options if [*x.widths.values()] == ([width] if width else [])]


def _solved(
    start: Choice, groups: list[list[Choice]], objective: str, limits: Mapping[str, float]
) -> Choice | None:
    if not all(groups):
        return None
    columns = [COSTS.index(name) for name in (objective, *limits)]
    groups = [_undominated(options, columns) for options in groups]
    costs = [np.array([each.costs[columns] for each in options]).T for options in groups]
    room = np.array([*limits.values()]) - start.costs[columns[1:]]
    if not limits:
        picks: list[int] | None = [0] * len(groups)
    elif (sum(each[1:].min(1) for each in costs) > room).any():
        return None
    else:  # The solver may exceed a limit by its tolerance.
        picks = knapsack([x[0] for x in costs], [x[1:] for x in costs], room * (1 - 1e-6))
    if picks is None:
        return None
    return sum((options[pick] for options, pick in zip(groups, picks, strict=True)), start)


def _undominated(options: Iterable[Choice], columns: list[int]) -> list[Choice]:
    """Drop the options that another matches or beats in all these costs. Less loss breaks ties."""
    kept: list[Choice] = []
    front = np.empty((0, len(columns)))
    for option in sorted(options, key=lambda each: (*each.costs[columns], each.costs[0])):
        if not (front <= option.costs[columns]).all(1).any():
            kept.append(option)
            front = np.vstack([front, option.costs[columns]])
    return kept
