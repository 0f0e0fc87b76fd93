"""Removing the tokens that the user's texts are unlikely to need: one decision, for their count."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.token_tables import KeptVocabulary
from secateurs._methods.costs.terms import Effect
from secateurs._methods.edit import Edit
from secateurs._methods.measured import MeasuredReduction, ReductionMethod, with_reductions
from secateurs._methods.protocol import Decision
from secateurs._methods.vocabulary.pieces import Pieces, read_pieces
from secateurs._methods.vocabulary.ranking import Ranking, dropped_scripts, rank_tokens
from secateurs._methods.vocabulary.tables import TokenTables, count_tokens, find_tables
from secateurs._runtimes.protocol import Artifact, ModuleRuntime
from secateurs._search.allocator import Config
from secateurs._search.budget import MACS, PARAMS, SIZE, TIME

_OPTIONS = 160
_TRIAL_SHARE = 0.05  # of the text, whose tokens are dropped to measure what that costs
_MOST_NAMED = 12


@dataclass(frozen=True, eq=False)
class _Ranked:
    tables: TokenTables
    pieces: Pieces
    ranking: Ranking
    counts: np.ndarray  # in the calibration texts

    def mask(self, count: int) -> np.ndarray:
        kept = np.zeros(self.tables.rows, bool)
        kept[self.ranking.order[:count]] = True
        return kept

    def reduction(self, kept: np.ndarray, uniform: bool = False) -> KeptVocabulary:
        ids, substitutes = tuple(np.flatnonzero(kept).tolist()), self.pieces.substitutes(kept)
        paths = self.tables.paths, self.tables.output_layers
        return KeptVocabulary(*paths, ids, False, torch.from_numpy(substitutes), uniform)


class Vocabulary(ReductionMethod):
    name, subject = "vocabulary", "cutting the vocabulary"
    saves = frozenset({TIME, SIZE, MACS, PARAMS})

    @classmethod
    def is_automatic(cls, runtime: object, original: object) -> bool:
        return False

    @classmethod
    def conflict(
        cls, runtime: ModuleRuntime, uniform: bool, original: Artifact | None
    ) -> str | None:
        return None

    @classmethod
    def obstacle(cls, analysis: Analysis) -> str | None:
        return found if isinstance(found := find_tables(analysis), str) else None

    def decisions(self, analysis: Analysis) -> list[Decision]:
        ranking, tables = self._ranked.ranking, self._ranked.tables
        options = np.unique(np.geomspace(ranking.least, tables.rows, _OPTIONS).round().astype(int))
        dropped = np.append(ranking.shares[ranking.order][::-1].cumsum()[::-1], 0)
        effect = Effect(tables.rows, products=tables.products, tensors=tables.weights)
        return [Decision("vocabulary", options, dropped[options] * self._loss_rate, effect)]

    def edit(self, edit: Edit, decisions: list[Decision], config: Config) -> Edit:
        ranked, count = self._ranked, config["vocabulary"]
        kept = ranked.mask(count)
        sentence = f"The vocabulary keeps {count:,} of {len(kept):,} tokens."
        if scripts := dropped_scripts(ranked.pieces, kept):
            more = len(scripts) - _MOST_NAMED
            names = ", ".join(scripts[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
            sentence += f" These scripts were dropped: {names}."
        reduction = ranked.reduction(kept, edit.analysis.uniform)
        edit = with_reductions(edit, [MeasuredReduction(reduction, count / len(kept), 0, sentence)])
        # The validation examples helped to choose the tokens, so they have none of the unseen ones.
        unseen = ranked.ranking.shares[~kept & (ranked.counts == 0)].sum()
        return replace(edit, unseen_loss=unseen * self._loss_rate / self.baseline.calibration.count)

    @cached_property
    def _ranked(self) -> _Ranked:
        tables = find_tables(self.baseline.analysis)
        assert not isinstance(tables, str)
        pieces = read_pieces(self.baseline.tokenizer, tables.rows)
        counts = count_tokens(tables, self.baseline.calibration.batches)
        return _Ranked(tables, pieces, rank_tokens(pieces, counts), counts)

    @cached_property
    def _loss_rate(self) -> float:
        """Measure the loss for each share of the text that is dropped, on the rarest tokens."""
        ranked, calibration = self._ranked, self.baseline.calibration
        counts = count_tokens(ranked.tables, calibration.validation or calibration.batches)
        rarest = ranked.ranking.order[ranked.ranking.least :][::-1]
        rarest = rarest[counts[rarest] > 0]
        dropped = rarest[
            : np.searchsorted(counts[rarest].cumsum(), _TRIAL_SHARE * counts.sum()) + 1
        ]
        kept = ranked.counts > 0
        kept[ranked.ranking.order[: ranked.ranking.least]], kept[dropped] = True, False
        loss = self.measured_loss(self.baseline.analysis, ranked.reduction(kept))
        if not (len(dropped) and np.isfinite(loss)):
            return float(calibration.count)
        return loss * counts.sum() / counts[dropped].sum()
