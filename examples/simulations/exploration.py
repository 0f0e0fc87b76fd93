"""Motion planners and diversity search are one kind of algorithm (Chenu and others, 2021).

Each selects samples and expands them. Selecting the nearest to a random goal (RRT, GEP) should
beat selecting the isolated ones (EST, novelty search) as long as an expansion stays near its
parent. For policies in a maze it does not, and novelty search should win by its small population.
The maze's walls and the throwing arm are our own, and there are fewer generations.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from examples.comparison import paired, run

WALLS = (-0.5, 1), (0, -1), (0.5, 1)  # each one's x, and the end at which it leaves a gap
START, HIDDEN, NEIGHBOURS = np.array([-1.0, 0]), 16, 15


def moved(places: np.ndarray, steps: np.ndarray) -> np.ndarray:
    after = (places + 0.1 * steps).clip(-1, 1)
    is_blocked = np.zeros(len(places), bool)
    for x, gap in WALLS:
        is_blocked |= ((places[:, 0] < x) != (after[:, 0] < x)) & (gap * after[:, 1] < 0.5)
    return np.where(is_blocked[:, None], places, after)


def walked(policies: np.ndarray) -> np.ndarray:
    """Where each network's walk through the maze ends."""
    weights, places = policies.reshape(-1, 5, HIDDEN), np.tile(START, (len(policies), 1))
    for _ in range(50):
        hidden = np.tanh(3 * (places[:, None] @ weights[:, :2] + weights[:, 2:3]))
        places = moved(places, np.tanh((hidden * weights[:, 3:]).sum(2)))
    return places


def thrown(policies: np.ndarray) -> np.ndarray:
    """Where the ball lands. One joint turns the arm, and three swing it."""
    speeds = np.tanh(policies.reshape(-1, 4, 5 * HIDDEN // 4).sum(2) / 6)
    forward, up = speeds[:, 1:] @ [0.3, 0.2, 0.1], speeds[:, 1:] @ [0.1, -0.2, 0.3]
    return np.c_[forward, 0.6 * speeds[:, 0]] * (up + np.sqrt(up**2 + 2))[:, None]


def mutated(policies: np.ndarray, random) -> np.ndarray:
    """The polynomial mutation, on a tenth of the weights."""
    sizes = 1 - random.random(policies.shape) ** (1 / 16)
    signs = random.choice([-2, 0, 2], policies.shape, p=[0.05, 0.9, 0.05])
    return (policies + sizes * signs).clip(-1, 1)


def coverage(outcomes: np.ndarray, cells: int) -> float:
    return (np.histogram2d(*outcomes.T, cells, [[-1, 1]] * 2)[0] > 0).mean()


def search(selection: str, samples, expand: Callable, outcome: Callable, rounds: int, random):
    """Return all outcomes. Each round expands as many samples as there were at the start."""
    count, outcomes = len(samples), outcome(samples)
    pool = np.arange(count)
    for _ in range(rounds):
        tree = KDTree(outcomes, balanced_tree=False)
        if selection == "goal":
            chosen = tree.query(random.uniform(-1, 1, (count, 2)))[1]
        else:
            near = tree.query(outcomes[pool], range(1, min(NEIGHBOURS, len(outcomes)) + 1))[0]
            scores = near.mean(1) + 1e-9
            kept = np.argsort(-scores)[: count if selection == "novel" else None]
            pool, scores = pool[kept], scores[kept]
            chosen = random.choice(pool, count, p=scores / scores.sum())
        new, pool = expand(samples[chosen], random), np.r_[pool, len(samples) + np.arange(count)]
        samples, outcomes = np.r_[samples, new], np.r_[outcomes, outcome(new)]
    return outcomes


def planned(selection: str, random) -> float:
    def expand(places, random):
        return moved(places, random.uniform(-1, 1, places.shape))

    return coverage(search(selection, START[None], expand, np.array, 1000, random), 4)


def evolved(outcome: Callable, rounds: int, selection: str, random) -> float:
    if selection == "random":
        return coverage(outcome(random.uniform(-1, 1, (20 * (rounds + 1), 5 * HIDDEN))), 10)
    policies = random.uniform(-1, 1, (20, 5 * HIDDEN))
    return coverage(search(selection, policies, mutated, outcome, rounds, random), 10)


def main(quick: bool) -> dict:
    def scores(method: Callable, selection: str) -> np.ndarray:
        seeds = range(2 if quick else 10)
        return np.array([method(selection, np.random.default_rng(seed)) for seed in seeds])

    rrt, est = scores(planned, "goal"), scores(planned, "isolated")
    print("Paper: RRT covers more than EST, GEP more than NS in throwing, and NS more in the maze")
    print("RRT and EST:", paired(rrt, est))
    for name, task in {"Throwing": (thrown, 100), "Maze": (walked, 100 if quick else 600)}.items():
        gep, ns, blind = (scores(partial(evolved, *task), x) for x in ("goal", "novel", "random"))
        print(f"{name}, GEP and NS: {paired(gep, ns)}; random search covers {blind.mean():.3f}")
    return {"rrt": rrt.mean(), "est": est.mean(), "novelty": ns.mean(), "random": blind.mean()}


if __name__ == "__main__":
    run(main, __doc__)
