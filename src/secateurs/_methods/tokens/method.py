"""Working on fewer tokens: one decision for the schedule of merges, and one for the last block."""

import math
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.isolation import quiet, seeded
from secateurs._data.models import throwaway
from secateurs._data.padding import with_padded_ends
from secateurs._errors import summarise
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.token_reduction import TokenReduction
from secateurs._graph.trace.nodes import Trace
from secateurs._methods.costs.terms import Effect
from secateurs._methods.edit import Edit
from secateurs._methods.measured import (
    MeasuredReduction,
    ReductionMethod,
    decision_between,
    reduced,
    with_reductions,
)
from secateurs._methods.protocol import Decision
from secateurs._methods.tokens.chain import Chain, find_chain, is_attention
from secateurs._methods.tokens.schedules import schedule, work_share
from secateurs._search.allocator import Config

_MERGES, _LAST_BLOCK = "tokens/merges", "tokens/last block"
_MEASURED_SHARES = 0.8, 0.62, 0.48, 0.36, 0.25
_DELAYS = 0.7, 1.0, 1.4, 2.0, 2.8
_SHARES = np.geomspace(0.25, 0.97, 70)
_LEAST_TO_MERGE = 9  # tokens
# By recording: whether tokens can be merged and whether unread rows can be skipped, or why neither.
_abilities: WeakKeyDictionary[Trace, tuple[bool, bool] | str] = WeakKeyDictionary()


class Tokens(ReductionMethod):
    name, subject = "tokens", "merging tokens"
    has_exact_savings = True

    @classmethod
    def obstacle(cls, analysis: Analysis) -> str | None:
        if analysis.trace not in _abilities:
            _abilities[analysis.trace] = _try_out(analysis)
        return found if isinstance(found := _abilities[analysis.trace], str) else None

    def decisions(self, analysis: Analysis) -> list[Decision]:
        chain, nodes, decisions = find_chain(analysis), analysis.trace.nodes, []
        assert isinstance(chain, Chain)
        can_merge, can_skip = _abilities[analysis.trace]  # type: ignore[str-unpack]
        if can_skip and math.isfinite(self.measured_loss(analysis, _skipping(chain))):
            last = nodes[chain.blocks[-1].start : chain.blocks[-1].end]
            start = next(n for n, node in enumerate(last) if is_attention(node, chain.tokens))
            effect = Effect(chain.tokens, nodes=frozenset(last[start:]))
            options = np.array([chain.read, chain.tokens])
            decisions.append(Decision(_LAST_BLOCK, options, np.zeros(2), effect, chain))
        if can_merge and not self.budget.is_empty:
            inside = nodes[chain.blocks[0].start : chain.blocks[-1].end]
            plain = _merging(chain, bool(decisions))
            decisions += decision_between(_MERGES, self._choices(analysis, plain), inside)
        return decisions

    def edit(self, edit: Edit, decisions: list[Decision], config: Config) -> Edit:
        """Merging includes skipping the last block's unread rows, which costs nothing."""
        last = [each for each in decisions if each.is_changed(config)][-1]
        if last.key == _MERGES:
            return with_reductions(edit, [last.detail[config[_MERGES]]])
        sentence = "The last block computes only the tokens that the outputs read."
        return with_reductions(edit, [MeasuredReduction(_skipping(last.detail), 1, 0, sentence)])

    def _choices(self, analysis: Analysis, plain: TokenReduction) -> list[MeasuredReduction]:
        """Measure a few amounts of merging, each at its best delay, and interpolate between."""

        def at(share: float, delay: float) -> TokenReduction:
            counts = schedule(plain.counts[0], plain.protected, len(plain.blocks), share, delay)
            return replace(plain, counts=counts)

        known: dict[TokenReduction, float] = {}

        def loss(reduction: TokenReduction) -> float:
            if reduction not in known:
                known[reduction] = max(self.measured_loss(analysis, reduction), 1e-12)
            return known[reduction]

        if plain.by_attention and not plain.read:  # The other tokens may matter as much.
            both = [replace(at(0.62, 1.4), by_attention=each) for each in (True, False)]
            plain = min(both, key=loss)
        points: list[tuple[float, float, float]] = []
        best = len(_DELAYS) // 2
        for share in _MEASURED_SHARES:
            near = range(max(best - 1, 0), min(best + 1 + (not points), len(_DELAYS)))
            reached = [n for n in near if work_share(at(share, _DELAYS[n]).counts) <= share]
            best = min(reached or near[:1], key=lambda n: loss(at(share, _DELAYS[n])))
            found = at(share, _DELAYS[best])
            points.append((work_share(found.counts), _DELAYS[best], loss(found)))
        if not all(math.isfinite(each[2]) for each in points):
            return []
        shares, delays, losses = np.array(sorted(points)).T
        choices = []
        for reduction in {at(x, float(np.interp(x, shares, delays))): None for x in _SHARES}:
            share = work_share(reduction.counts)
            # The loss grows about as the square of what is taken away.
            root = np.interp(share, [*shares, 1], [*np.sqrt(losses), 0])
            choices.append(
                MeasuredReduction(reduction, share, float(root**2), _in_words(reduction))
            )
        return choices


def _skipping(chain: Chain) -> TokenReduction:
    return TokenReduction(chain.paths[-1:], (chain.tokens,), chain.leading, chain.read)


def _merging(chain: Chain, skips: bool) -> TokenReduction:
    counts = schedule(chain.tokens, chain.leading, len(chain.blocks), 0.6, 1)
    return TokenReduction(chain.paths, counts, chain.leading, chain.read * skips, chain.leading > 0)


def _try_out(analysis: Analysis) -> tuple[bool, bool] | str:
    if isinstance(chain := find_chain(analysis), str):
        return chain
    reason = "it has too few tokens or blocks to merge."

    def works(reduction: TokenReduction, call: Call, is_exact: bool) -> bool:
        nonlocal reason
        try:
            found, rows = _outputs(reduced(analysis, reduction), call, chain)
        except Exception as error:
            reason = f"its blocks need all their tokens in their places ({summarise(error)})."
            return False
        expected, _ = _outputs(throwaway(analysis.model), call, chain)
        pairs = zip(found, expected, strict=True)
        if rows != (reduction.read or chain.tokens) or not all(
            a.shape == b.shape and (not is_exact or close(a, b, 1)) for a, b in pairs
        ):
            reason = "the model's own outputs may need every token."
            return False
        return True

    can_skip = chain.read > 0 and works(_skipping(chain), analysis.call, is_exact=True)
    is_worth_it = chain.tokens - chain.leading >= _LEAST_TO_MERGE and len(chain.blocks) > 1
    # transformers drops a mask that hides nothing, so the example alone may not show it.
    calls = filter(None, (analysis.call, with_padded_ends(analysis.call)))
    can_merge = (
        is_worth_it
        and not chain.is_text
        and all(works(_merging(chain, can_skip), call, False) for call in calls)
    )
    return (can_merge, can_skip) if can_merge or can_skip else reason


def _outputs(model: nn.Module, call: Call, chain: Chain) -> tuple[list[Tensor], int]:
    """Return the outputs, with those that `forward=` leaves out, and the last block's rows."""
    own, last = list[Tensor](), list[Tensor]()
    for module, seen in ((model, own), (model.get_submodule(chain.paths[-1]), last)):
        module.register_forward_hook(lambda _, __, x, seen=seen: seen.extend(trees.tensors(x)))
    with quiet(), seeded(0):
        return [*call.outputs(model), *own], last[0].shape[1]


def _in_words(reduction: TokenReduction) -> str:
    first, *later = reduction.counts
    return f"By merging, {first} tokens fall to {later[-1]} ({', '.join(map(str, later))})."
