"""Curiosity and surprise get a car up a hill (Pecháč and Farkaš, 2021), and its actor is shrunk.

Curiosity is a forward model's error. Surprise is how far a second model misjudges that error. The
paper's agent is paid the greater of the two, beside the reward of continuous MountainCar. Here
each action is held for eight steps, and all the runs of DDPG learn side by side as one batch.
"""

import copy
from functools import partial
from itertools import pairwise

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import SHARE, compare, descend, magnitude_rows, mlp, paired, run, widest

HOLD, EPISODE, WIDTH, DISCOUNT, SENSITIVITY = 8, 125, 32, 0.97, 0.01
AGENTS = {"gated": (1, 1), "no": (0, 0), "curiosity's": (1, 0), "surprise's": (0, 1)}
RATES = 3e-4, 1e-3


class Cars:
    def __init__(self, seeds) -> None:
        self.all = [gymnasium.make("MountainCarContinuous-v0").unwrapped for _ in seeds]
        for car, seed in zip(self.all, seeds, strict=True):
            car.reset(seed=int(seed))

    def states(self) -> Tensor:
        return torch.tensor(
            (np.array([x.state for x in self.all]) - [-0.3, 0]) / [0.9, 0.07]
        ).float()

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The rewards, and whether each car has arrived."""
        outcomes = np.zeros((len(self.all), 2), np.float32)
        for car, action, outcome in zip(self.all, actions.tolist(), outcomes, strict=True):
            for _ in range(HOLD):
                outcome += car.step(action)[1:3]
                if outcome[1]:
                    break
        return torch.from_numpy(outcomes).unbind(1)


class Networks(nn.Module):
    """One network for each seed and agent. The agents of a seed start from the same weights."""

    def __init__(self, seeds: int, agents: int, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ParameterList(
            ((2 * torch.rand(seeds, a + 1, b) - 1) / a**0.5).repeat(agents, 1, 1)
            for a, b in pairwise(widths)
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, 2)
        for n, layer in enumerate(self.layers):
            x = torch.baddbmm(layer[:, -1:], x.relu() if n else x, layer[:, :-1])
        return x

    def as_actor(self, number: int) -> nn.Module:
        actor = network(self.layers[0].shape[2])
        for linear, layer in zip(actor[::2], self.layers, strict=True):
            linear.load_state_dict({"weight": layer[number, :-1].T, "bias": layer[number, -1]})
        return actor.eval()


def network(width: int) -> nn.Sequential:
    return mlp(2, width, width, 1).append(nn.Tanh())


def intrinsic(error: Tensor, expected: Tensor, scales: Tensor) -> Tensor:
    ratio = error.clamp_min(1e-8) / expected.clamp_min(1e-8)
    surprise = (ratio + 1 / ratio - 2) * ((error - expected).abs() > SENSITIVITY)
    return (scales[:, None] * torch.cat([error, surprise], 2).tanh()).amax(2, keepdim=True)


def trained(agents: list, seeds: int, steps: int, rate: float, width: int = WIDTH):
    """The actors, and their external rewards in 1,000 of the car's steps, as (agents, seeds)."""
    new, count = partial(Networks, seeds, len(agents)), seeds * len(agents)
    actor, critic = learners = nn.ModuleList([new(2, width, width, 1), new(3, WIDTH, WIDTH, 1)])
    forward, meta, frozen = new(3, WIDTH, 2), new(3, WIDTH, 1), copy.deepcopy(learners)
    others = nn.ModuleList([critic, forward, meta])
    acting, judging = (torch.optim.Adam(x.parameters(), rate, fused=True) for x in (actor, others))
    cars = Cars(np.tile(np.random.randint(10**6, 10**7, seeds), len(agents)))
    scales, memory = torch.tensor(agents).repeat_interleave(seeds, 0), torch.zeros(count, steps, 7)
    ages = torch.zeros(count)
    for step in range(steps):
        state, noise = cars.states(), torch.randn(seeds, 1).repeat(len(agents), 1)
        action = actor(state[:, None])[:, 0].tanh().detach() + (0.6 - 0.5 * step / steps) * noise
        reward, is_done = cars.step(action := action.clamp(-1, 1))
        memory[:, step] = torch.column_stack([state, action, reward, is_done, cars.states()])
        ages = (ages + 1) * (1 - is_done) % EPISODE
        for number in (ages == 0).nonzero():
            cars.all[number].reset()
        batch = memory[:, torch.randint(step + 1, (64,))]
        state, action, reward, is_done, after = batch.split([2, 1, 1, 1, 2], 2)
        error = (forward(state, action) - after).square().mean(2, keepdim=True)
        expected = meta(state, action)
        with torch.no_grad():
            later = DISCOUNT * (1 - is_done) * frozen[1](after, frozen[0](after).tanh())
            wanted = (reward + intrinsic(error, expected, scales)) / 10 + later
            for slow, fast in zip(frozen.parameters(), learners.parameters(), strict=True):
                slow.lerp_(fast, 0.02)
        loss = F.mse_loss(critic(state, action), wanted) + F.mse_loss(expected, error.detach())
        descend(judging, count * (loss + error.mean()))
        descend(acting, -count * critic(state, actor(state).tanh()).mean())
    return actor, (memory[..., 3].mean(1) * EPISODE).view(len(agents), seeds).numpy()


@torch.no_grad()
def play(actor, seeds) -> tuple[np.ndarray, Tensor]:
    """The return from each start, and all the states on the way."""
    cars, total, states = Cars(seeds), 0, []
    is_driving = torch.ones(len(seeds), dtype=torch.bool)
    while is_driving.any() and len(states) < EPISODE:
        states.append(cars.states()[is_driving])
        reward, is_done = cars.step(actor(cars.states()))
        total, is_driving = total + reward * is_driving, is_driving & (is_done == 0)
    return total.numpy(), torch.cat(states)


def episode_return(actor, seeds) -> np.ndarray:
    return play(actor, seeds)[0]


def visited(actor) -> Tensor:
    return play(actor, np.random.randint(10**6, 10**7, 100))[1]


def best_of(actors: Networks, count: int) -> nn.Module:
    candidates = map(actors.as_actor, range(count))
    return max(candidates, key=lambda each: episode_return(each, range(10)).mean())


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    np.random.seed(0)
    steps, seeds, distill_steps = (4000, 6, 100) if quick else (8000, 15, 1000)
    if quick:
        actors, _ = trained([AGENTS["gated"]], seeds, steps, RATES[1])
    else:
        trials = [trained([*AGENTS.values()], 5, steps, rate)[1].mean(1) for rate in RATES]
        rates = dict(zip(AGENTS, np.take(RATES, np.argmax(trials, 0)), strict=True))
        found = {}
        for name, scales in AGENTS.items():
            torch.manual_seed(1)
            np.random.seed(1)
            found[name] = trained([scales], seeds, steps, rates[name])
        print(
            "Paper: 66.1, against 53.4 with no reward, 54.8 with curiosity's, 60.2 with surprise's"
        )
        for name in [*AGENTS][1:]:
            print(f"Against {name} reward:", paired(found["gated"][1][0], found[name][1][0]))
        actors = found["gated"][0]

    actor = best_of(actors, seeds)
    options = {"steps": distill_steps, "metric": episode_return, "eval_data": range(50)}
    result = sec.shrink(actor, visited, methods="prune", params=SHARE, **options)
    models = {"original": actor, "secateurs": result.model}
    if not quick:
        models |= magnitude_rows(actor, torch.zeros(2, 2), visited, distill_steps)
        width = widest(network, actor)[0].out_features
        small, _ = trained([AGENTS["gated"]], seeds, steps, rates["gated"], width)
        models["from scratch"] = best_of(small, seeds)
    return compare(models, partial(episode_return, seeds=range(1000, 1200)), "Return")


if __name__ == "__main__":
    run(main, __doc__)
