"""An assistant learns when to open a door (Keurulainen, Westerlund, Kaski and Ilin, 2021).

A walker heads for one of four goals, always the same one. An observer watches the start of four
earlier walks and sums them up in two numbers. From those, a policy decides whether opening the door
is worth its cost. Walkers take shortest paths, so both returns are known, and the policy climbs
the exact gradient of its expected return where the paper uses PPO.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import shortest_path
from torch import nn
from torch.distributions import Categorical

import secateurs as sec
from examples.comparison import SHARE, by_magnitude, compare, run, widest

GRID = [
    "...#...",
    "...D...",
    "...#...",
    "...#...",
    "...###.",
    ".......",
    ".......",
]
CELLS = np.array(list("".join(GRID)))
PLACES = np.stack(np.divmod(np.arange(49), 7), 1)
IS_NEXT_TO = np.abs(PLACES[:, None] - PLACES).sum(2) == 1
CLOSED, OPEN = (
    torch.tensor(shortest_path(IS_NEXT_TO * np.outer(free, free), unweighted=True)).float()
    for free in (CELLS == ".", CELLS != "#")
)
FREE, WALL = torch.tensor(np.flatnonzero(CELLS == ".")), torch.tensor(CELLS != ".")


def layouts(*shape: int):
    """The cells of the walker and of the four goals."""
    return FREE[torch.rand(*shape, len(FREE)).topk(5).indices]


def planes(cells):
    things = F.one_hot(cells, 49).float()
    return torch.cat([things, WALL.expand_as(things[..., :1, :])], -2).unflatten(-1, (7, 7))


def returns_of(cells, goal):
    """With the door closed, and opened. A step or the door costs 1, and the goal pays 1."""
    ends = cells[:, 0], cells[torch.arange(len(cells)), 1 + goal]
    return torch.stack([1 - CLOSED[ends], -OPEN[ends]], 1)


def walkers(count: int):
    """Four steps of four earlier walks, and the number of the goal."""
    goal, cells = torch.randint(4, (count,)), layouts(count, 4)
    aim, frames = cells[torch.arange(count), :, 1 + goal], []
    for _ in range(4):
        within_reach = CLOSED[cells[..., 0]] <= 1
        remaining = (CLOSED[aim] + torch.rand(count, 4, 49) / 2).where(within_reach, torch.inf)
        cells = torch.cat([remaining.argmin(2, keepdim=True), cells[..., 1:]], 2)
        frames.append(cells)
    return planes(torch.stack(frames, 2)), goal


def convolutions(inputs: int, width: int) -> list[nn.Module]:
    layers = []
    for each in (inputs, width):
        layers += [nn.Conv2d(each, width, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(width)]
    return [*layers, nn.Flatten()]


class Assistant(nn.Module):
    def __init__(self, width: int = 16, watches: bool = True) -> None:
        super().__init__()
        self.watches = watches
        self.see = nn.Sequential(*convolutions(6, width))
        self.walk = nn.Sequential(nn.Linear(49 * width, 2 * width), nn.ReLU())
        self.code = nn.Sequential(nn.Linear(2 * width, 2), nn.Tanh())
        self.decide = nn.Sequential(*convolutions(8, 2 * width), nn.Linear(98 * width, 2))

    def observe(self, history):
        if not self.watches:
            return torch.zeros(len(history), 2)
        frames = self.see(history.flatten(0, 2)).unflatten(0, (-1, 4, 4))
        return self.code(self.walk(frames.mean(2)).mean(1))

    def act(self, now, code) -> Categorical:
        tiled = code[:, :, None, None].expand(-1, -1, 7, 7)
        return Categorical(logits=self.decide(torch.cat([now, tiled], 1)))

    def forward(self, history, now) -> Categorical:
        return self.act(now, self.observe(history))


def descend(parameters, losses, steps: int) -> None:
    optimizer = torch.optim.Adam(parameters, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        losses().backward()
        optimizer.step()
        schedule.step()


def trained(model: Assistant, steps: int) -> Assistant:
    """The observer learns to name the goal. It is then frozen, and the policy learns."""
    head = nn.Linear(2, 4)

    def naming_loss():
        history, goal = walkers(32)
        return F.cross_entropy(3 * head(model.observe(history)), goal)

    if model.watches:
        descend([*model.parameters(), *head.parameters()], naming_loss, steps)
    model.eval().decide.train()
    history, goals = walkers(2 * steps)
    with torch.no_grad():
        codes = torch.cat([model.observe(each) for each in history.split(32)])

    def lost_return():
        rows, now = torch.randint(len(codes), (64,)), layouts(64)
        choice, returns = model.act(planes(now), codes[rows]), returns_of(now, goals[rows])
        return -((choice.probs * returns).sum(1) + 0.3 * choice.entropy()).mean()

    descend(model.decide.parameters(), lost_return, 3 * steps)
    return model.eval()


def examples(count: int):
    """The arguments of the assistant, and both actions' returns."""
    (history, goal), now = walkers(count), layouts(count)
    return (history, planes(now)), returns_of(now, goal)


def episode_return(policy, data):
    (history, now), returns = data
    pieces = zip(history.split(64), now.split(64), strict=True)
    return returns.gather(1, torch.cat([policy(*each).mode for each in pieces])[:, None])[:, 0]


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    steps, width = (150, 8) if quick else (1200, 16)
    model, test = trained(Assistant(width), steps), examples(1000 if quick else 4000)
    closed, opened = test[1].mean(0)
    print("Paper: closed -5.85, open -5.19, not watching -4.82, watching -4.59, oracle -4.47")
    print(f"Here: closed {closed:.2f}, open {opened:.2f}, oracle {test[1].amax(1).mean():.2f}")

    data, distill_steps = examples(64 if quick else 6000)[0], 5 if quick else 500
    result = sec.shrink(
        model,
        data,
        methods="prune",
        params=SHARE,
        steps=distill_steps,
        metric=episode_return,
        eval_data=examples(64 if quick else 500),
    )

    models = {"original": model, "secateurs": result.model}
    if not quick:
        cut = models["magnitude"] = by_magnitude(model, examples(2)[0])
        models["magnitude, distilled"] = sec.distill(cut, model, data, steps=distill_steps)
        models["from scratch"] = trained(widest(Assistant, model), steps)
        models["not watching"] = trained(Assistant(width, watches=False), steps)
    scores = compare(models, lambda each: episode_return(each, test), "Return")
    print(f"A random policy gets {test[1].mean():.2f}")
    return scores | {"random": test[1].mean().item(), "best fixed": max(closed, opened).item()}


if __name__ == "__main__":
    run(main, __doc__)
