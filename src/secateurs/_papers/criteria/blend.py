"""An evolutionary search for each group's mix of criteria (He et al., 2021)."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import scipy

_CROSSOVER, _MUTATION, _DROP = 0.8, 0.1, 0.05


def scaled(scores: np.ndarray) -> np.ndarray:
    """Scale each row to the range from 0 to 1. A constant row becomes 0.5."""
    span = np.ptp(scores, axis=1, keepdims=True)
    return np.divide(
        scores - scores.min(1, keepdims=True), span, np.full(scores.shape, 0.5), where=span > 0
    )


def agreement(scores: np.ndarray) -> np.ndarray:
    """Return Spearman's correlation between the rows, which is 0 for a constant row."""
    ranks = scipy.stats.rankdata(scores, axis=1) - (scores.shape[1] + 1) / 2
    ranks /= np.maximum(np.linalg.norm(ranks, axis=1, keepdims=True), 1e-12)
    return ranks @ ranks.T


def blend(
    groups: Sequence[np.ndarray],
    loss_of: Callable[[np.ndarray], float],
    *,
    clusters: int = 3,
    population: int = 12,
    generations: int = 5,
) -> np.ndarray:
    """Return the blended scores of all units for which `loss_of` is least.

    Each group is a matrix of (criteria, units). Criteria that agree are clustered. A genome is a
    matrix of (groups, criteria), which gives weight to at most one criterion of each cluster.
    """
    from sklearn.cluster import KMeans  # Importing it would delay every command.

    random, count = np.random.default_rng(np.random.randint(2**31)), len(groups[0])
    groups = [scaled(each) for each in groups]
    with warnings.catch_warnings(action="ignore"):  # KMeans warns if some clusters are empty
        means = KMeans(min(clusters, count), random_state=0)
        cluster_of = [means.fit_predict(agreement(each)) for each in groups]

    def scores(genome: np.ndarray) -> np.ndarray:
        return np.hstack([mix @ each for mix, each in zip(genome, groups, strict=True)])

    def mutated(genome: np.ndarray, probability: float) -> np.ndarray:
        for mix, labels in zip(genome, cluster_of, strict=True):
            for members in (np.flatnonzero(labels == label) for label in np.unique(labels)):
                if random.random() < probability:
                    mix[members] = 0
                    mix[random.choice(members)] = random.random()
                elif random.random() < _DROP and np.delete(mix, members).any():
                    mix[members] = 0
        return genome

    def parent() -> np.ndarray:
        return ranked[random.integers(len(ranked), size=2).min()][1]

    def child() -> np.ndarray:
        swapped = random.random((len(groups), 1)) < 0.5 * (random.random() < _CROSSOVER)
        return mutated(np.where(swapped, parent(), parent()), _MUTATION)

    genomes = [np.tile(row, (len(groups), 1)) for row in np.eye(count)]
    genomes += [mutated(np.zeros((len(groups), count)), 1) for _ in range(population)]
    ranked: list[tuple[float, np.ndarray]] = []
    for _ in range(generations):
        evaluated = [(loss_of(scores(genome)), genome) for genome in genomes]
        ranked = sorted(ranked[:1] + evaluated, key=lambda pair: pair[0])[:population]
        genomes = [child() for _ in range(population)]
    return scores(ranked[0][1])
