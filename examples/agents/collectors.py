"""Eight agents collect objects with a transformer's Q-values (Motokawa and Sugawara, 2021).

Each cell of an agent's view is a token, and only a class token asks. The baseline is convolutional.
All agents share one network, where the paper gives each its own. The transformer is then shrunk on
the views that it meets.
"""

import copy
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import (
    SHARE,
    compare,
    descend,
    magnitude_rows,
    means,
    paired,
    run,
    tuned,
    widest,
)

AGENTS, OBJECTS, EPISODE, REACH, VIEW = 8, 40, 200, 3, 7
WORLDS, MEMORY, DISCOUNT, EPSILON = 4, 100_000, 0.9, 0.05
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


def floor_plan() -> tuple[np.ndarray, np.ndarray]:
    """The walls, with a margin for the views, and the cells of the four rooms."""
    walls = np.pad(np.zeros((22, 38), bool), 1, constant_values=True)
    walls[9:15:5] = walls[:9, 20] = walls[14:, 20] = True
    walls[9:15:5, 9:12] = walls[9:15:5, 29:32] = False
    cells = np.argwhere(~walls)
    is_room = (cells[:, 0] < 9) | (cells[:, 0] > 14)
    return np.pad(walls, REACH, constant_values=True), cells[is_room] + REACH


class Worlds:
    def __init__(self, count: int, seed: int | None = None) -> None:
        self.random = np.random.default_rng(np.random.randint(1, 2**31) if seed is None else seed)
        walls, self.rooms = floor_plan()
        self.planes, self.each = np.zeros((3, count, *walls.shape), bool), np.arange(count)
        self.agents, self.objects, self.walls = self.planes
        cells = np.stack([self.random.permutation(self.rooms) for _ in self.each])
        self.places, self.walls[:] = cells[:, :AGENTS], walls
        self.agents[self.each, *self.places.T] = True
        self.objects[self.each, *cells[:, AGENTS : AGENTS + OBJECTS].T] = True

    def views(self) -> Tensor:
        windows = sliding_window_view(self.planes, (VIEW, VIEW), (2, 3))
        rows, columns = (self.places - REACH).reshape(-1, 2).T
        return torch.tensor(windows[:, self.each.repeat(AGENTS), rows, columns]).transpose(0, 1)

    def step(self, actions: Tensor) -> Tensor:
        """The agents move in turn. Returns their rewards."""
        rewards = np.zeros((len(self.each), AGENTS), np.float32)
        for agent, moves in enumerate(MOVES[actions.view(-1, AGENTS).T.numpy()]):
            place = self.places[:, agent]
            wanted = self.each, *(place + moves).T
            is_blocked = self.agents[wanted] | self.walls[wanted]
            is_found = self.objects[wanted] & ~is_blocked
            self.agents[self.each, *place.T] = False
            place += moves * ~is_blocked[:, None]
            self.agents[self.each, *place.T] = True
            rewards[:, agent] = 1 * is_found - is_blocked
            for world in np.flatnonzero(is_found):
                free = self.rooms[~self.planes[:2, world, *self.rooms.T].any(0)]
                self.objects[world, *place[world]] = False
                self.objects[world, *free[self.random.integers(len(free))]] = True
        return torch.tensor(rewards).flatten()


class Transformer(nn.Module):
    def __init__(self, head_width: int = 16) -> None:
        super().__init__()
        width, self.head_width = 4 * head_width, head_width
        self.embed = nn.Linear(3, width)
        self.token = nn.Parameter(torch.randn(1, 1, width) / 2)
        self.positions = nn.Parameter(torch.randn(VIEW**2, width) / 2)
        self.norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4))

    def attend(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """The class token after attention, and the weights with which it read the tokens."""
        cells = self.embed(views.flatten(2).mT) + self.positions
        x = self.norm(torch.cat([self.token.expand(views.shape[0], -1, -1), cells], 1))
        query, key, value = (
            each.unflatten(2, (-1, self.head_width)).transpose(1, 2)
            for each in (self.query(x[:, :1]), self.key(x), self.value(x))
        )
        weights = (query @ key.mT / self.head_width**0.5).softmax(3)
        return self.token[0] + self.out((weights @ value).flatten(1)), weights

    def forward(self, views: Tensor) -> Tensor:
        x = self.attend(views)[0]
        return self.head(x + self.feed(self.second_norm(x)))


def convolutional() -> nn.Module:
    first = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)
    second = nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 4)
    return nn.Sequential(*first, *second, *head).to(memory_format=torch.channels_last)


@torch.no_grad()
def act(model: nn.Module, views: Tensor, epsilon: float) -> Tensor:
    greedy = torch.cat([model(each.float()).argmax(1) for each in views.split(64)])
    return greedy.where(torch.rand(len(views)) >= epsilon, torch.randint_like(greedy, 4))


def trained(model: nn.Module, steps: int, rate: float = 5e-4) -> nn.Module:
    optimizer, count = torch.optim.Adam(model.parameters(), rate, fused=True), WORLDS * AGENTS
    before, after = torch.zeros(2, MEMORY, 3, VIEW, VIEW, dtype=torch.bool)
    actions, rewards = torch.zeros(MEMORY, dtype=torch.long), torch.zeros(MEMORY)
    for step in range(steps):
        if step % EPISODE == 0:
            views = (worlds := Worlds(WORLDS)).views()
        if step % 250 == 0:
            frozen = copy.deepcopy(model).requires_grad_(False)
        new = slice(step * count % MEMORY, step * count % MEMORY + count)
        before[new], actions[new] = views, act(model, views, max(1 - 3 * step / steps, EPSILON))
        rewards[new] = worlds.step(actions[new])
        after[new] = views = worlds.views()
        rows = torch.randint(min((step + 1) * count, MEMORY), (64,))
        wanted = rewards[rows] + DISCOUNT * frozen(after[rows].float()).amax(1)
        values = model(before[rows].float()).gather(1, actions[rows, None])[:, 0]
        descend(optimizer, F.huber_loss(values, wanted))
    return model.eval()


def play(model: nn.Module, episodes: int, seed=None, epsilon=EPSILON) -> tuple[np.ndarray, Tensor]:
    """The objects collected in each episode, and the views at every fifth step."""
    worlds, views, found = Worlds(episodes, seed), [], 0
    for _ in range(EPISODE):
        views.append(worlds.views())
        found += worlds.step(act(model, views[-1], epsilon)).view(episodes, -1).relu().sum(1)
    return found.numpy(), torch.cat(views[::5]).float()


def visited(model: nn.Module, episodes: int) -> Tensor:
    return play(model, episodes)[1]


@torch.no_grad()
def attention_by_cell(model: Transformer) -> tuple[np.ndarray, np.ndarray]:
    """The mean weight on an object and on an empty cell, in views that show an object."""
    views = visited(model, 4)
    views = views[views[:, 1].flatten(1).any(1)]
    weights = model.attend(views)[1].mean(1)[:, 0, 1:]
    kinds = views[:, 1].flatten(1), views.sum(1).flatten(1) == 0
    return tuple(((weights * each).sum(1) / each.sum(1)).numpy() for each in kinds)


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    np.random.seed(0)
    steps, distill_steps, episodes = (3000, 1500, 30) if quick else (15_000, 3000, 100)

    def objects(model: nn.Module) -> np.ndarray:
        return play(model, episodes, seed=0)[0]

    def runs(build) -> list:
        return tuned(
            lambda rate: trained(build(), steps, rate),
            (5e-4, 1.5e-3),
            lambda each: play(each, 30, seed=1)[0],
        )

    if quick:
        model = trained(Transformer(), steps)
    else:
        model, *_ = ours = runs(Transformer)
        print("Paper: 310.44 objects against the baseline's 276.76, and attention on objects")
        print("Here:", paired(means(ours, objects), means(runs(convolutional), objects)))
        for each in ours:
            print("Attention on an object and on an empty cell:", paired(*attention_by_cell(each)))

    data = partial(visited, episodes=4 if quick else 20)
    result = sec.shrink(model, data, methods="prune", params=SHARE, steps=distill_steps)
    print(result.report)

    models = {"original": model, "secateurs": result.model}
    if not quick:
        models |= magnitude_rows(model, visited(model, 1)[:2], data, distill_steps)
        models["from scratch"] = trained(widest(Transformer, model), steps)
    scores = compare(models, objects, "Objects in an episode")
    return scores | {"random": play(model, 10, epsilon=1)[0].mean()}


if __name__ == "__main__":
    run(main, __doc__)
