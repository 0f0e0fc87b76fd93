"""A policy gradient schedules a cluster's jobs (Yao, Chen and Zhang, 2021), and is shrunk.

The paper's DeepCM mixes each job set's own baseline with that of all sets, and DeepRM does not.
The jobs and the three machines are those of its heaviest load. Here a job starts when it is placed,
and one small network scores each pair of a job and a machine, where the paper's reads an image.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import (
    SHARE,
    compare,
    descend,
    magnitude_rows,
    means,
    mlp,
    paired,
    run,
    tuned,
    widest,
)

JOBS, MACHINES, UNITS, SLOTS, FEATURES = 50, 3, 8, 10, 10
SETS, EPISODES, HORIZON = 8, 8, 300


def job_set(seed: int) -> np.ndarray:
    """Each job's duration and its two demands. One job arrives in each step."""
    random = np.random.default_rng(seed)
    is_long = random.random(JOBS) < 0.2
    durations = np.where(is_long, random.integers(10, 16, JOBS), random.integers(1, 4, JOBS))
    return np.c_[durations, random.permuted(random.integers([4, 1], [7, 3], (JOBS, 2)), axis=1)]


class Clusters:
    def __init__(self, seeds) -> None:
        self.jobs = np.array([*map(job_set, seeds)], np.float32)
        self.each, self.now = np.arange(len(seeds)), np.zeros(len(seeds), int)
        self.is_left = np.ones((len(seeds), JOBS), bool)
        self.free = np.full((len(seeds), MACHINES, 2), UNITS, np.float32)
        self.released = np.zeros((len(seeds), HORIZON, MACHINES, 2), np.float32)

    def options(self) -> tuple[np.ndarray, np.ndarray]:
        """The features of each placement and, last, of waiting; and which of them are possible."""
        self.waits = waits = self.is_left & (np.arange(JOBS) <= self.now[:, None])
        self.queue = np.argsort(~waits, 1, kind="stable")[:, :SLOTS]
        jobs, free = self.jobs[self.each[:, None], self.queue, None], self.free[:, None]
        fits = (jobs[..., 1:] <= free).all(3) & waits[self.each[:, None], self.queue, None]
        x = np.zeros((len(jobs), SLOTS * MACHINES + 1, FEATURES), np.float32)
        pairs = x[:, :-1].reshape(-1, SLOTS, MACHINES, FEATURES)
        pairs[..., :3], pairs[..., 3] = jobs / [15, UNITS, UNITS], 1 / jobs[..., 0]
        pairs[..., 4:6], x[:, -1, 6] = (free - jobs[..., 1:]) / UNITS, 1
        state = waits.sum(1) / SLOTS, self.now / JOBS, self.free.mean((1, 2)) / UNITS
        x[..., 7:] = np.transpose(state)[:, None]
        is_stuck = (self.free == UNITS).all((1, 2)) & waits.any(1)
        return x, np.c_[fits.reshape(len(jobs), -1), ~is_stuck]

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Returns how much the mean slowdown has grown."""
        passes = actions == SLOTS * MACHINES
        own, (slots, machines) = self.each[~passes], np.divmod(actions[~passes], MACHINES)
        self.is_left[own, self.queue[own, slots]] = False
        jobs = self.jobs[own, self.queue[own, slots]]
        self.free[own, machines] -= jobs[:, 1:]
        self.released[own, (self.now[own] + jobs[:, 0].astype(int)) % HORIZON, machines] += jobs[
            :, 1:
        ]
        self.now += passes
        due = self.each[passes], self.now[passes] % HORIZON
        self.free[passes] += self.released[due]
        self.released[due] = 0
        return passes * (self.waits / self.jobs[..., 0]).mean(1)


def network(width: int = 32) -> nn.Module:
    return mlp(FEATURES, width, width, 1)


def shortest_first(x: Tensor) -> Tensor:
    """On the fullest machine that has room."""
    return (100 * x[:, 3] - 0.01 * x[:, 4:6].sum(1))[:, None]


def scores_of(policy, rows: Tensor, is_possible: Tensor) -> Tensor:
    return torch.full(is_possible.shape, -1e9).masked_scatter(is_possible, policy(rows))


@torch.no_grad()
def play(policy, seeds, explores: bool = False) -> list[Tensor]:
    """For all steps: the possible options' features, which are possible, actions and costs."""
    clusters, steps = Clusters(seeds), []
    while clusters.is_left.any():
        x, is_possible = map(torch.from_numpy, clusters.options())
        scores = scores_of(policy, rows := x[is_possible], is_possible)
        actions = (
            scores - explores * (-torch.rand_like(scores).clamp_min(1e-9).log()).log()
        ).argmax(1)
        costs = torch.tensor(clusters.step(actions.numpy()))
        steps.append((rows, is_possible[None], actions[None], costs[None]))
    return [*map(torch.cat, zip(*steps, strict=True))]


def slowdown(policy, seeds) -> np.ndarray:
    return 1 + play(policy, seeds)[3].sum(0).numpy()


def speed(policy, seeds) -> np.ndarray:
    return -slowdown(policy, seeds)


def visited(policy) -> Tensor:
    return play(policy, np.random.randint(10**6, 10**7, 30))[0]


def trained(policy: nn.Module, rounds: int, own_share: float, rate: float) -> nn.Module:
    optimizer = torch.optim.Adam(policy.parameters(), rate)
    for _ in range(rounds):
        seeds = np.random.randint(10**6, 10**7, SETS).repeat(EPISODES)
        rows, is_possible, actions, costs = play(policy, seeds, explores=True)
        later = costs.flip(0).cumsum(0).flip(0).unflatten(1, (SETS, EPISODES))
        own = later.mean(2, keepdim=True)
        baseline = own_share * own + (1 - own_share) * own.mean(1, keepdim=True)
        chosen = scores_of(policy, rows, is_possible).log_softmax(2).gather(2, actions[..., None])
        descend(optimizer, (chosen[..., 0] * (later - baseline).flatten(1)).sum(0).mean())
    return policy.eval()


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    np.random.seed(0)
    rounds, distill_steps = (60, 100) if quick else (400, 1000)
    score = partial(slowdown, seeds=range(1000, 1100 if quick else 2000))

    def new(own_share: float, rate: float) -> nn.Module:
        return trained(network(), rounds, own_share, rate)

    if quick:
        policy = new(0.9, 0.01)
    else:
        validate = partial(speed, seeds=range(300))
        fused, plain = (tuned(partial(new, x), (3e-3, 1e-2), validate) for x in (0.9, 1))
        print("Paper: a slowdown of 2.235, against 2.241 for DeepRM and 2.248 for shortest first")
        print("Against DeepRM:", paired(means(fused, score), means(plain, score)))
        print("Against shortest first:", paired(means(fused, score), score(shortest_first).mean()))
        policy = fused[0]

    options = {"steps": distill_steps, "metric": speed, "eval_data": range(100)}
    result = sec.shrink(policy, visited, methods="prune", params=SHARE, **options)
    models = {"original": policy, "secateurs": result.model}
    if not quick:
        models |= magnitude_rows(policy, visited(policy)[:2], visited, distill_steps)
        models["from scratch"] = trained(widest(network, policy), rounds, 0.9, 0.01)
    aimless = score(lambda rows: torch.rand(len(rows), 1)).mean()
    print(f"A random scheduler gets {aimless:.3f}")
    return compare(models, score, "Slowdown") | {"random": aimless}


if __name__ == "__main__":
    run(main, __doc__)
