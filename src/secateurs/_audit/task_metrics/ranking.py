"""Mean reciprocal rank and nDCG@10, by query.

Tied scores count as in a random order, so the order of the data never helps a model.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy

from secateurs._audit.metrics.paired import paired_means
from secateurs._audit.task_metrics.interface import (
    MetricDefinition,
    Prediction,
    TaskContext,
    TaskScore,
)
from secateurs._audit.task_metrics.pair_scores import read_pairs, scored_pairs
from secateurs._errors import SecateursError, worded

_CUTOFF = 10


def reciprocal_rank(relevance: np.ndarray, scores: np.ndarray) -> float:
    """The expected reciprocal rank of the first relevant candidate."""
    best = scores[relevance > 0].max()
    above, tied = int((scores > best).sum()), int((scores == best).sum())
    relevant = int((relevance[scores == best] > 0).sum())
    places = np.arange(tied - relevant + 1)
    hit = relevant / (tied - places)  # the probability at each place, if none came before
    none_before = np.cumprod(np.append(1, 1 - hit[:-1]))
    return float((none_before * hit / (above + 1 + places)).sum())


def _ndcg(relevance: np.ndarray, scores: np.ndarray) -> float:
    from sklearn.metrics import ndcg_score

    return float(ndcg_score([relevance], [scores], k=_CUTOFF)) if len(scores) > 1 else 1.0


def _require_queries(context: TaskContext) -> None:
    if context.queries is None:
        raise SecateursError(
            "A ranking metric needs to know which examples compete. Give each example's query "
            f"with {worded(python='queries=', command_line='--query-column')}."
        )


def _score(
    of_query: Callable[[np.ndarray, np.ndarray], float],
    depth: int,
    predictions: list[Prediction],
    context: TaskContext,
) -> TaskScore:
    """Without labels, the original's best `depth` candidates are relevant, the best one most."""
    assert context.queries is not None
    by_query = defaultdict(list)
    for pair in scored_pairs(predictions):
        by_query[context.queries[pair.index]].append(pair)
    rows = []
    for pairs in by_query.values():
        old, new = np.array([p.original for p in pairs]), np.array([p.candidate for p in pairs])
        if pairs[0].label is None:
            relevance = (depth + 1 - scipy.stats.rankdata(-old, "min")).clip(0)
        else:
            relevance = np.array([pair.label for pair in pairs]).clip(0)
        if relevance.any():
            rows.append([of_query(relevance, scores) for scores in (old, new, np.zeros(len(old)))])
    if not rows:
        raise SecateursError("No query has a relevant candidate: no label is above 0.")
    if max(map(len, by_query.values())) == 1:
        raise SecateursError(
            "Every query has one candidate, so there is nothing to rank. Give the candidates that "
            "compete the same query."
        )
    before, after, by_chance = np.array(rows).T
    paired = paired_means(before, after, trials=len(rows))
    left_out = len(by_query) - len(rows)
    note = f"{left_out:,} of {len(by_query):,} queries have no relevant candidate and do not count."
    return TaskScore(paired, (note,) if left_out else (), before.mean() <= by_chance.mean())


MRR, NDCG = (
    MetricDefinition(name, "ranking", "queries", read_pairs, score, require=_require_queries)
    for name, score in (
        ("mrr", partial(_score, reciprocal_rank, 1)),
        ("ndcg@10", partial(_score, _ndcg, _CUTOFF)),
    )
)
