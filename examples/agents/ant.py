"""A four-legged robot learns faster with one controller for each leg (Schilling, 2021).

Each controller sees the body and its own leg, and is paid for speed less its own effort. The
baseline is one controller that sees and moves everything. Both learn by PPO in MuJoCo's Ant, for a
hundredth of the paper's steps, in episodes a fifth as long, and at its usual width only. As in the
paper's table of rewards, staying upright earns nothing. The four controllers are then shrunk.
"""

from functools import partial

import gymnasium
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

EPISODE, WORLDS, SEEN, DISCOUNT, TRACE, SPREAD = 200, 10, 105, 0.95, 0.9, 0.3
BODY = np.r_[:5, 13:19]
# In the order of the motors: each leg's angles, speeds and contact forces.
LEGS = [
    np.r_[BODY, 5 + 2 * n, 6 + 2 * n, 19 + 2 * n, 20 + 2 * n, 33 + 18 * n : 51 + 18 * n]
    for n in (3, 0, 1, 2)
]
VIEWS = {"legs": np.array(LEGS), "central": np.arange(SEEN)[None]}


class Controllers(nn.Module):
    def __init__(self, width: int = 64, kind: str = "legs", outputs: int | None = None) -> None:
        super().__init__()
        self.kind, (count, seen) = kind, VIEWS[kind].shape
        sizes = seen, width, width, outputs or 8 // count
        self.all = nn.ModuleList(mlp(*sizes, activation=nn.Tanh) for _ in range(count))
        self.register_buffer("views", torch.tensor(VIEWS[kind]))
        self.register_buffer("mean", torch.zeros(SEEN))
        self.register_buffer("spread", torch.ones(SEEN))
        for layer in (x for each in self.all for x in each[::2]):
            nn.init.xavier_uniform_(layer.weight, 1 if layer.out_features == width else 0.01)
            nn.init.zeros_(layer.bias)

    def forward(self, states: Tensor) -> Tensor:
        """Returns (examples, controllers, outputs)."""
        seen = ((states - self.mean) / self.spread)[:, self.views]
        return torch.stack([each(seen[:, n]) for n, each in enumerate(self.all)], 1)


@torch.no_grad()
def play(policy, seeds, spread: Tensor | float = 0) -> tuple[Tensor, Tensor, Tensor]:
    """The states, the actions, and each controller's rewards, by step and by episode."""
    worlds = gymnasium.make_vec("Ant-v5", len(seeds), terminate_when_unhealthy=False)
    states = [torch.tensor(worlds.reset(seed=[*map(int, seeds)])[0]).float()]
    actions, rewards = [], []
    for _ in range(EPISODE):
        wanted = policy(states[-1])
        actions.append(action := wanted + spread * torch.randn_like(wanted))
        state, *_, details = worlds.step((action := action.clamp(-1, 1)).flatten(1).numpy())
        states.append(torch.tensor(state).float())
        shared = torch.tensor(details["x_velocity"] + details["reward_contact"]).float()
        rewards.append(shared[:, None] / action.shape[1] - 0.5 * action.square().sum(2))
    return torch.stack(states), torch.stack(actions), torch.stack(rewards)


def episode_return(policy, seeds) -> np.ndarray:
    return play(policy, seeds)[2].sum((0, 2)).numpy()


def visited(policy) -> Tensor:
    return play(policy, np.random.randint(10**6, 10**7, 15))[0].flatten(0, 1)


def advantages(rewards: Tensor, values: Tensor) -> Tensor:
    errors = rewards + DISCOUNT * values[1:] - values[:-1]
    for step in reversed(range(EPISODE - 1)):
        errors[step] += DISCOUNT * TRACE * errors[step + 1]
    return errors


def trained(policy: Controllers, rounds: int, rate: float) -> Controllers:
    critic, count = Controllers(64, policy.kind, 1), len(policy.all)
    log_spread = torch.full((count, 8 // count), np.log(SPREAD), requires_grad=True)
    weights = [*policy.parameters(), *critic.parameters(), log_spread]
    optimizer = torch.optim.Adam(weights, rate, fused=True)

    def log_chance(states: Tensor, actions: Tensor) -> Tensor:
        return -(((actions - policy(states)) / log_spread.exp()).square() / 2 + log_spread).sum(2)

    for number in range(rounds):
        seeds = np.random.randint(10**6, 10**7, WORLDS)
        states, actions, rewards = play(policy, seeds, log_spread.exp())
        for each in (policy, critic) * (number == 0):
            each.mean, each.spread = states.mean((0, 1)), states.std((0, 1)) + 0.2
        with torch.no_grad():
            values = critic(states.flatten(0, 1)).view(-1, WORLDS, count)
            gains = advantages(count * rewards / 5, values)
            parts = (x.flatten(0, 1) for x in (states[:-1], actions, gains, gains + values[:-1]))
            states, actions, gains, returns = parts
            before, gains = log_chance(states, actions), (gains - gains.mean(0)) / gains.std(0)
        for rows in (x for _ in range(8) for x in torch.randperm(len(states)).split(250)):
            ratio = (log_chance(states[rows], actions[rows]) - before[rows]).exp()
            gain = torch.minimum(ratio * gains[rows], ratio.clamp(0.8, 1.2) * gains[rows])
            error = (critic(states[rows])[..., 0] - returns[rows]).square()
            descend(optimizer, (error - gain).mean())
    return policy.eval()


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    np.random.seed(0)
    rounds, distill_steps = (25, 100) if quick else (50, 1000)
    score = partial(episode_return, seeds=range(1000, 1010 if quick else 1050))

    def new(kind: str, rate: float) -> Controllers:
        return trained(Controllers(kind=kind), rounds, rate)

    if quick:
        policy = new("legs", 1e-3)
    else:
        validate = partial(episode_return, seeds=range(20))
        legs, central = (tuned(partial(new, kind), (3e-4, 1e-3), validate) for kind in VIEWS)
        print("Paper: a return of 3,704 against the central controller's 2,169, and sooner")
        print("Here:", paired(means(legs, score), means(central, score)))
        policy = legs[0]

    options = {"steps": distill_steps, "metric": episode_return, "eval_data": range(10)}
    result = sec.shrink(policy, visited, methods="prune", params=SHARE, **options)
    models = {"original": policy, "secateurs": result.model}
    if not quick:
        models |= magnitude_rows(policy, torch.zeros(2, SEEN), visited, distill_steps)
        models["from scratch"] = trained(widest(Controllers, policy), rounds, 1e-3)
    still = score(lambda states: torch.zeros(len(states), 4, 2)).mean()
    print(f"Standing still gets {still:.1f}")
    return compare(models, score, "Return") | {"still": still}


if __name__ == "__main__":
    run(main, __doc__)
