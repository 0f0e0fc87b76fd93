"""QMIX for unlike agents, by transfer and then in turns (Wan, Xu and Li, 2021), and shrunk.

In place of StarCraft, a fast agent and a slow one must cover two landmarks, in the particle worlds
of `mpe2`. Each kind has its own network. Both start from one that a team of like agents has
learned, and only one kind learns at a time. The baselines are QMIX with one shared network, and
with two that learn together. The networks have no memory.
"""

import copy
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from mpe2 import simple_spread_v4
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

EPISODE, SEEN, ACTIONS, WORLDS, DISCOUNT, TURN = 25, 14, 5, 4, 0.9, 250
AGENTS, ALIKE, UNLIKE = 2, (5, 5), (8, 1.5)  # the force with which each agent moves
METHODS = "two stages", "shared", "separate"


class Worlds:
    """Each agent's view ends with its number."""

    def __init__(self, forces: tuple, count: int) -> None:
        options = {"N": AGENTS, "local_ratio": 0, "max_cycles": EPISODE}
        self.all = [simple_spread_v4.parallel_env(**options) for _ in range(count)]
        self.names = self.all[0].possible_agents
        for each in self.all:
            for agent, force in zip(each.unwrapped.world.agents, forces, strict=True):
                agent.accel = force

    def reset(self, seeds) -> Tensor:
        return self._views([x.reset(seed=int(n))[0] for x, n in zip(self.all, seeds, strict=True)])

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        named = (dict(zip(self.names, each, strict=True)) for each in actions.tolist())
        views, rewards, *_ = zip(*(x.step(next(named)) for x in self.all), strict=True)
        return self._views(views), torch.tensor([float(each[self.names[0]]) for each in rewards])

    def _views(self, seen) -> Tensor:
        views = torch.tensor(np.array([[*each.values()] for each in seen]))
        return torch.cat([views, torch.eye(AGENTS).expand(len(seen), -1, -1)], 2)


class Team(nn.Module):
    def __init__(self, width: int = 64, networks: int = 2) -> None:
        super().__init__()
        self.kinds = nn.ModuleList(mlp(SEEN, width, width, ACTIONS) for _ in range(networks))

    def forward(self, views: Tensor) -> Tensor:
        if len(self.kinds) == 1:
            return self.kinds[0](views)
        return torch.stack([each(views[:, n]) for n, each in enumerate(self.kinds)], 1)


class Mixer(nn.Module):
    """The team's value rises with each agent's, since the state gives only positive weights."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.sizes = [AGENTS * width, width, width, 1]
        self.of_state = mlp(AGENTS * SEEN, 64, sum(self.sizes))

    def forward(self, values: Tensor, actions: Tensor, views: Tensor) -> Tensor:
        first, bias, second, offset = self.of_state(views.flatten(1)).split(self.sizes, 1)
        chosen = values.gather(2, actions[..., None])
        hidden = F.elu((chosen * first.abs().unflatten(1, (AGENTS, -1))).sum(1) + bias)
        return (hidden * second.abs()).sum(1) + offset[:, 0]


def qmix(team: Team, forces: tuple, steps: int, rate: float, in_turns: bool = False) -> Team:
    worlds, memory = Worlds(forces, WORLDS), []
    both = nn.ModuleList([team, mixer := Mixer()])
    optimizer = torch.optim.Adam(both.parameters(), rate, fused=True)
    for step in range(steps):
        if step % EPISODE == 0:
            views = worlds.reset(np.random.randint(10**6, 10**7, WORLDS))
        if step % 50 == 0:
            frozen = copy.deepcopy(both).requires_grad_(False)
            for n, kind in enumerate(team.kinds):
                kind.requires_grad_(not in_turns or n == step // TURN % 2)
        with torch.no_grad():
            values, epsilon = team(views), max(1 - 3 * step / steps, 0.05)
        explores = torch.rand(*values.shape[:2], 1) < epsilon
        actions = torch.rand_like(values).where(explores, values).argmax(2)
        after, rewards = worlds.step(actions)
        new, views = (views, actions, rewards, after), after
        memory = memory or [each.new_empty(steps, *each.shape) for each in new]
        for kept, each in zip(memory, new, strict=True):
            kept[step] = each
        rows = torch.randint((step + 1) * WORLDS, (128,))
        before, actions, rewards, after = (each.flatten(0, 1)[rows] for each in memory)
        with torch.no_grad():
            later = frozen[1](frozen[0](after), team(after).argmax(2), after)
        loss = F.huber_loss(mixer(team(before), actions, before), rewards + DISCOUNT * later)
        descend(optimizer, loss)
    return team.requires_grad_().eval()


def trained(method: str, steps: int, rate: float, width: int = 64) -> Team:
    team = Team(width, 1 if method == "shared" else 2)
    if method == "two stages":  # The first stage's steps come out of the same allowance.
        source = qmix(Team(width, 1), ALIKE, steps // 5, rate).kinds[0]
        for kind in team.kinds:
            kind[:-1].load_state_dict(source[:-1].state_dict())
        return qmix(team, UNLIKE, steps - steps // 5, rate, in_turns=True)
    return qmix(team, UNLIKE, steps, rate)


@torch.no_grad()
def play(team, seeds) -> tuple[np.ndarray, Tensor]:
    """The return from each start, and all the views on the way."""
    worlds, total = Worlds(UNLIKE, len(seeds)), 0
    views = [worlds.reset(seeds)]
    for _ in range(EPISODE):
        after, rewards = worlds.step(team(views[-1]).argmax(2))
        views.append(after)
        total += rewards.numpy()
    return total, torch.cat(views)


def episode_return(team, seeds) -> np.ndarray:
    return play(team, seeds)[0]


def visited(team) -> Tensor:
    return play(team, np.random.randint(10**6, 10**7, 100))[1]


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    np.random.seed(0)
    steps, distill_steps = (4000, 300) if quick else (10_000, 1000)
    validate, score = (partial(episode_return, seeds=x) for x in (range(100), range(1000, 1300)))
    if quick:
        team = trained("two stages", steps, 2e-3)
    else:
        found = {x: tuned(partial(trained, x, steps), (7e-4, 2e-3), validate) for x in METHODS}
        print("Paper: two stages win 8 to 20 points more often than one shared network, or two")
        for name in METHODS[1:]:
            pair = (means(found[each], score) for each in ("two stages", name))
            print(f"Two stages against {name}:", paired(*pair))
        team = found["two stages"][0]

    options = {"steps": distill_steps, "metric": episode_return, "eval_data": range(100)}
    result = sec.shrink(team, visited, methods="prune", params=SHARE, **options)
    models = {"original": team, "secateurs": result.model}
    if not quick:
        models |= magnitude_rows(team, visited(team)[:2], visited, distill_steps)
        width = widest(Team, team).kinds[0][0].out_features
        models["from scratch"] = trained("two stages", steps, 2e-3, width)
    aimless = score(lambda views: torch.rand(len(views), 2, ACTIONS)).mean()
    alone = score(lambda views: team(views) * torch.tensor([[1], [0]])).mean()
    print(f"A random team gets {aimless:.1f}, and this one {alone:.1f} if its slow agent stands")
    return compare(models, score, "Return")


if __name__ == "__main__":
    run(main, __doc__)
