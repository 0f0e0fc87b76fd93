"""A generator's decisions: each matrix's type, each block's width, the blocks and the vocabulary.

A matrix costs the product of its type's price, its share of the width, and whether its block stays.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from secateurs._data.decoders import matrix_of
from secateurs._data.fingerprint import fingerprint
from secateurs._fit.decoder.sensitivity import Sensitivity
from secateurs._fit.decoder.stack import Stack
from secateurs._fit.weight_types import WeightType
from secateurs._graph.surgery.token_tables import KeptVocabulary
from secateurs._search.allocator import Config, Problem, Variable
from secateurs._search.budget import MACS, PARAMS, SIZE, TIME
from secateurs._search.polynomial import Cost, Length
from secateurs._search.solver import LossCurve

_CUT_ERROR = 2.5  # a cut's measured KL divergence over the predicted one
_VOCABULARY = "vocabulary"


@dataclass(frozen=True)
class DecoderEdit:
    """All that a config changes in a generator."""

    types: Mapping[str, WeightType] = field(default_factory=dict)  # The others stay in float.
    widths: Mapping[int, int] = field(default_factory=dict)  # of the narrowed blocks
    removed: frozenset[int] = frozenset()
    tokens: KeptVocabulary | None = None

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
    fuses_layers: bool = False  # whether those that read one input must have one type


class Decisions:
    def __init__(self, stack: Stack, sensitivity: Sensitivity, allowed: Allowed) -> None:
        self._stack, self._found, self._allowed = stack, sensitivity, allowed
        self._shapes = {key: matrix_of(module).shape for module, key in stack.keys.items()}
        self._block_of = {
            stack.key(n, name): n for n, shape in enumerate(stack.shapes) for name in shape.inputs
        }
        self._tables = {stack.keys[stack.table], stack.keys[stack.head]}
        # The matrix whose decision each follows.
        self._leaders = {key: key for key in self._shapes} | {
            stack.key(n, name): stack.key(n, first)
            for n, shape in enumerate(stack.shapes if allowed.fuses_layers else ())
            for name, first in shape.inputs.items()
        }
        self._leaders |= dict.fromkeys(stack.experts, next(iter(stack.experts), ""))
        self._protected = {self._leaders.get(key) for key in allowed.protected}
        self._losses: dict[str, dict[str, float]] = {}  # of the types that suit all its followers
        for key, own in sensitivity.losses.items():
            total = self._losses.get(self._leaders[key], dict.fromkeys(own, 0))
            self._losses[self._leaders[key]] = {x: total[x] + own[x] for x in total if x in own}
        self._types = {key: self._types_of(key) for key in self._shapes}
        self._width_keys = self._narrowable()

    def problem(self, times: Mapping[str, float], size: int, parameters: int) -> Problem:
        """`times` holds the share of a token's time that one weight of each type takes."""
        variables = [*self._variables()]
        whole = np.array([each.curve.widths[-1] for each in variables])
        places = {each.key: number for number, each in enumerate(variables)}

        def cost(keys: Sequence[str], prices: Mapping[str, float] | None, total: float = 0) -> Cost:
            """What the model holds beside these matrices makes up the `total`."""
            terms, charged = [], {}
            for key in keys:
                shares = [x for x in self._scaled_by(key) if x in places]
                lengths = [Length(0, ((places[x], 1 / whole[places[x]]),)) for x in shares]
                if prices:
                    place = places[self._leaders[key]]
                    charged[place] = np.array([0, *(prices[x.name] for x in self._types[key])])
                    lengths.append(Length(0, ((place, 1),)))
                terms.append((float(self._shapes[key].numel()), lengths))
            rest = total and total - Cost(terms, len(whole)).with_charges(charged)(whole)
            return Cost([*terms, (rest, [])], len(whole)).with_charges(charged)

        sizes = {x.name: x.bits / 8 for x in (*self._allowed.types, self._allowed.float_type)}
        every, per_token = [*self._shapes], sorted(per_token_keys(self._stack))
        costs = {SIZE: cost(every, sizes, size), PARAMS: cost(every, None, parameters)}
        costs |= {MACS: cost(per_token, None), TIME: cost(per_token, times)}
        return Problem(variables, costs, whole)

    def edit(self, config: Config) -> DecoderEdit:
        removed = frozenset(n for n in range(len(self._stack.blocks)) if f"block/{n}" in config)
        narrowed = {n: key for n, key in self._width_keys.items() if n not in removed}
        widths = {n: config[key] for n, key in narrowed.items() if key in config}
        # An encoder costs no time for a token, so it would stay in float. It goes with the rest.
        if any(key in config for key in self._shapes):
            config = {**dict.fromkeys(self._shapes.keys() - self._found.losses.keys(), 1), **config}
        config = {**config, **{key: config[x] for key, x in self._leaders.items() if x in config}}
        types = {}
        for key in (
            x for x in self._shapes if x in config and self._block_of.get(x) not in removed
        ):
            columns = self._shapes[key][1]
            if (n := self._block_of.get(key)) in widths and key == self._feed_forward(n)[-1]:
                columns = widths[n]
            # A type whose tiles do not fit the narrowed layer gives way to the next finer one.
            finer = self._types[key][config[key] - 1 : -1]
            if kind := next((each for each in finer if columns % each.tile == 0), None):
                types[key] = kind.for_rows_of(columns)
        kept = (x for x, _ in self._allowed.vocabularies if len(x.ids) == config.get(_VOCABULARY))
        return DecoderEdit(types, widths, removed, next(kept, None))

    def _types_of(self, key: str) -> list[WeightType]:
        """List the matrix's types, the lossiest first and float last."""
        allowed, losses = self._allowed, self._losses.get(self._leaders[key])
        if self._leaders[key] in self._protected:
            types = []
        elif losses is None:  # An encoder runs once, and is not measured, so it keeps 8 bits.
            types = [
                x for x in allowed.types if x.bits >= 8 and self._shapes[key][1] % x.tile == 0
            ][:1]
        else:
            types = sorted(
                (x for x in allowed.types if x.name in losses), key=lambda x: -losses[x.name]
            )
        return [*types, allowed.float_type]

    def _feed_forward(self, block: int | None) -> list[str]:
        assert block is not None
        shape = self._stack.shapes[block]
        return [
            self._stack.key(block, x) for x in (*shape.producers, shape.last) if x in shape.inputs
        ]

    def _narrowable(self) -> dict[int, str]:
        """Return the key of each block's width. Some formats hold only one for all."""
        blocks = [
            n
            for n in self._found.orders
            if self._allowed.protected.isdisjoint(self._feed_forward(n))
        ]
        if self._allowed.uneven_widths:
            return {n: f"width/{n}" for n in sorted(blocks)}
        return (
            dict.fromkeys(sorted(blocks), "width") if len(blocks) == len(self._stack.blocks) else {}
        )

    def _scaled_by(self, key: str) -> list[str]:
        """Return the decisions to whose options the matrix's size is proportional."""
        if (block := self._block_of.get(key)) is None:
            return [_VOCABULARY] * (key in self._tables)
        is_narrowed = block in self._width_keys and key in self._feed_forward(block)
        return [f"block/{block}", *([self._width_keys[block]] if is_narrowed else [])]

    def _variables(self) -> Iterator[Variable]:
        leaders = [key for key, leader in self._leaders.items() if key == leader]
        found, numbers = self._found, {key: n for n, key in enumerate(leaders)}
        for key in leaders:
            by_type = self._losses.get(key, {})
            losses = {n: by_type.get(x.name, 0) for n, x in enumerate(self._types[key], 1)}
            yield Variable(key, "quantize", kl_curve(losses))
        for key in dict.fromkeys(self._width_keys.values()):
            own = [found.width_losses[n] for n, each in self._width_keys.items() if each == key]
            widths = set(own[0]).intersection(*own)
            numbers[key] = len(numbers)
            yield Variable(
                key, "prune", kl_curve({w: _CUT_ERROR * sum(x[w] for x in own) for w in widths})
            )
        for block in self._removable():
            inner = [numbers[key] for key, n in self._block_of.items() if n == block]
            inner += [numbers[key]] if (key := f"width/{block}") in numbers else []
            losses = {0: _CUT_ERROR * found.removal_losses[block], 1: 0}
            yield Variable(f"block/{block}", "prune", kl_curve(losses, tuple(inner)))
        if smaller := self._allowed.vocabularies:
            losses = {len(kept.ids): loss for kept, loss in smaller}
            losses[len(matrix_of(self._stack.table))] = 0
            yield Variable(_VOCABULARY, _VOCABULARY, kl_curve(losses))

    def _removable(self) -> list[int]:
        """The first block stays, and so does the half that matters more."""
        protected = {self._block_of.get(key) for key in self._allowed.protected}
        blocks = sorted(
            {*self._block_of.values()} - {0} - protected, key=self._found.removal_losses.__getitem__
        )
        return blocks[: len(blocks) // 2] if self._allowed.removes_blocks else []


def kl_curve(kl_by_option: Mapping[int, float], inner: tuple[int, ...] = ()) -> LossCurve:
    """The search's loss for a language model is twice the KL divergence."""
    options = sorted(kl_by_option)
    return LossCurve(
        np.array(options), 2 * np.array([kl_by_option[x] for x in options], float), inner
    )


def per_token_keys(stack: Stack) -> set[str]:
    """Return the weights that are multiplied for each new token."""
    names = (
        (n, name)
        for n, shape in enumerate(stack.shapes)
        for name in shape.inputs.keys() - shape.once
    )
    return {stack.key(*each) for each in names} | {stack.keys[stack.head]}
