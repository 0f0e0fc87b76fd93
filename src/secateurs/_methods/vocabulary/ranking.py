"""Ordering a vocabulary by how often the user's texts will need each token.

A thousand texts show only the commonest tokens. The others are ranked by the tokenizer's own
frequencies, corrected by how much their spelling resembles that of the texts.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from secateurs._methods.vocabulary.pieces import Pieces, script_of

_OTHER_SCRIPT = 30.0  # taken from the log-probability of a token in a script that no text used
_RESEMBLANCE = 0.4  # the weight of the spelling, against that of the tokenizer's frequencies
_SMOOTHING = 1.0  # occurrences of a trigram
_LEAST_OF_A_SCRIPT, _DROPPED_BELOW = 20, 0.1  # tokens, and the share of them that stays


@dataclass(frozen=True, eq=False)
class Ranking:
    order: np.ndarray  # the ids, the most needed first
    least: int  # so many of the first must stay
    shares: np.ndarray  # of new text, which each id is expected to make up


def rank_tokens(vocabulary: Pieces, counts: np.ndarray) -> Ranking:
    """`counts` holds how often each id occurs in the calibration texts."""
    seen = counts > 0
    scores = vocabulary.log_priors + _RESEMBLANCE * _resemblance(vocabulary, seen)
    scripts = [{*map(script_of, text)} - {None} for text in vocabulary.texts]
    used = set().union(*(scripts[number] for number in np.flatnonzero(seen)))
    is_foreign = [
        bool(own - used) or not text for own, text in zip(scripts, vocabulary.texts, strict=True)
    ]
    scores -= _OTHER_SCRIPT * np.array(is_foreign)
    scores[[*vocabulary.required]] = scores.min()  # Special tokens have made-up frequencies.
    # By Good and Turing, unseen tokens are together as frequent as those that were seen once.
    unseen = max((counts == 1).sum(), 1) / (counts.sum() + 1)
    shares = (1 - unseen) * counts / max(counts.sum(), 1)
    shares[~seen] = unseen * softmax(scores[~seen]) if not seen.all() else 0

    characters = {each for number in np.flatnonzero(seen) for each in vocabulary.texts[number]}
    spelling = (n for n, text in enumerate(vocabulary.texts) if text.strip() in characters)
    first = _with_parents(vocabulary, [*sorted(vocabulary.required), *spelling], {})
    least, ranked = len(first), np.lexsort((-scores, -counts)).tolist()
    return Ranking(np.array([*_with_parents(vocabulary, ranked, first)]), least, shares)


def _with_parents(
    vocabulary: Pieces, ids: Iterable[int], order: dict[int, None]
) -> dict[int, None]:
    """Add the ids to `order`, each after the tokens from which it is merged."""
    for number in ids:
        if number not in order:
            _with_parents(vocabulary, vocabulary.parents.get(number, ()), order)
            order[number] = None
    return order


def _resemblance(vocabulary: Pieces, seen: np.ndarray) -> np.ndarray:
    """Return how much likelier each token's trigrams are among the seen tokens than among all."""
    trigrams = [[text[n : n + 3] for n in range(len(text) - 2)] for text in vocabulary.texts]
    everywhere = Counter(each for own in trigrams for each in own)
    in_texts = Counter(each for number in np.flatnonzero(seen) for each in trigrams[number])
    rate = in_texts.total() / max(everywhere.total(), 1)
    log_ratios = {
        each: math.log((in_texts[each] + _SMOOTHING) / (rate * count + _SMOOTHING))
        for each, count in everywhere.items()
    }
    return np.array([sum(map(log_ratios.__getitem__, own)) for own in trigrams])


def dropped_scripts(vocabulary: Pieces, kept: np.ndarray) -> list[str]:
    """List the scripts that have lost nearly all their tokens, the largest first."""
    before, after = Counter[str](), Counter[str]()
    for text, stays in zip(vocabulary.texts, kept, strict=True):
        if script := next(filter(None, map(script_of, text)), None):
            before[script] += 1
            after[script] += bool(stays)
    return [
        script
        for script, count in before.most_common()
        if after[script] == 0
        or (count >= _LEAST_OF_A_SCRIPT and after[script] < _DROPPED_BELOW * count)
    ]
