"""Policy horizon regression in four rooms (Wagner, Janschek, Uelwer and Harmeling, 2021).

A policy learns by A2C to reach a goal. More heads then learn its next actions, so that one pass
gives several. Then it is shrunk.
"""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

import secateurs as sec
from examples.comparison import SHARE, by_magnitude, compare, run, widest

HORIZON, PATIENCE, DISCOUNT = 4, 100, 0.95
ROOMS = [
    "#############",
    "#.....#.....#",
    "#.....#.....#",
    "#...........#",
    "#.....#.....#",
    "#.....#.....#",
    "##.####.....#",
    "#.....###.###",
    "#.....#.....#",
    "#.....#..G..#",
    "#...........#",
    "#.....#.....#",
    "#############",
]

# A state is a cell and a heading. The tables below hold the whole simulator.
HEADINGS = (0, 1), (1, 0), (0, -1), (-1, 0)
STATES = [(y, x, h) for y in range(13) for x in range(13) for h in range(4) if ROOMS[y][x] != "#"]


def outcomes(y: int, x: int, heading: int) -> list[int]:
    """Of turning left, turning right and going forward."""
    ahead = y + HEADINGS[heading][0], x + HEADINGS[heading][1], heading
    turned = [(y, x, (heading + turn) % 4) for turn in (-1, 1)]
    return [*map(STATES.index, [*turned, ahead if ahead in STATES else (y, x, heading)])]


def view(y: int, x: int, heading: int):
    """Planes of walls, of the goal, and of the agent for each heading."""
    planes = torch.zeros(6, 13, 13)
    planes[:2] = torch.tensor([[[cell == kind for cell in row] for row in ROOMS] for kind in "#G"])
    planes[2 + heading, y, x] = 10  # one cell, which the walls would drown
    return planes


NEXT = torch.tensor([outcomes(*state) for state in STATES])
VIEWS = torch.stack([view(*state) for state in STATES])
IS_GOAL = torch.tensor([ROOMS[y][x] == "G" for y, x, _ in STATES])
SHUFFLED = torch.randperm(len(STATES), generator=torch.Generator().manual_seed(0))
TEST, CHECK, STARTS = SHUFFLED[~IS_GOAL[SHUFFLED]].tensor_split([100, 130])


class Policy(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Conv2d(6, width, 3, 2, 1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, 2, 1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * width, 32 * width),
            nn.ReLU(),
        )
        self.heads = nn.Linear(32 * width, 3 * HORIZON)

    def forward(self, views) -> Categorical:
        return Categorical(logits=self.heads(self.trunk(views)).unflatten(1, (HORIZON, 3)))


def some_starts(count: int):
    return STARTS[torch.randint(len(STARTS), (count,))]


def train_first_head(policy: Policy, updates: int) -> None:
    """A2C. The policy is fixed during a rollout, so one pass over all states serves it."""
    critic = nn.Linear(policy.heads.in_features, 1)
    parameters = [*policy.parameters(), *critic.parameters()]
    optimizer, states = torch.optim.Adam(parameters, 7e-4, fused=True), some_starts(64)
    ages = torch.zeros(64)
    for _ in range(updates):
        features = policy.trunk(VIEWS)
        choice, values = Categorical(logits=policy.heads(features)[:, :3]), critic(features)[:, 0]
        rollout = []
        for _ in range(8):
            actions = choice.probs[states].multinomial(1)[:, 0]
            after, ages = NEXT[states, actions], ages + 1
            is_over = IS_GOAL[after] | (ages >= PATIENCE)
            rollout.append((states, actions, after, is_over))
            states, ages = some_starts(64).where(is_over, after), ages * ~is_over
        worth = torch.where(IS_GOAL, 1, DISCOUNT * values.detach())  # of arriving there
        future, loss = values.detach()[states], 0
        for before, actions, after, is_over in reversed(rollout):
            future = worth[after].where(is_over, DISCOUNT * future)
            surprise = future - values[before]
            loss += surprise.square() / 2 - surprise.detach() * choice.logits[before, actions]
            loss -= 0.003 * choice.entropy()[before]
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()


@torch.no_grad()
def play(policy, starts, horizon: int = HORIZON):
    """Each episode's return and number of actions, and the states that were seen."""
    states, taken, seen = starts, torch.zeros(len(starts)), []
    for step in range(PATIENCE):
        if not (going := ~IS_GOAL[states]).any():
            break
        if step % horizon == 0:
            plans = policy(VIEWS[states]).logits.argmax(2)
        seen.append(states[going])
        states, taken = NEXT[states, plans[:, step % horizon]].where(going, states), taken + going
    return IS_GOAL[states] * (1 - 0.9 * taken / PATIENCE), taken, torch.cat(seen)


def train_later_heads(policy: Policy, updates: int) -> None:
    """On successful episodes. A frozen copy gives the targets, so the first head cannot drift."""
    seen = play(policy, STARTS[play(policy, STARTS, 1)[0] > 0], 1)[2].unique()
    choices = copy.deepcopy(policy)(VIEWS).logits[:, 0].argmax(1)
    states, wanted = seen, []
    for _ in range(HORIZON):
        wanted.append(choices[states].where(~IS_GOAL[states], -1))
        states = NEXT[states, choices[states]].where(~IS_GOAL[states], states)
    optimizer, wanted = torch.optim.Adam(policy.parameters(), 1e-3), torch.stack(wanted, 1)
    for rows in torch.randint(len(seen), (updates, 64)):
        optimizer.zero_grad()
        F.nll_loss(policy(VIEWS[seen[rows]]).logits.mT, wanted[rows], ignore_index=-1).backward()
        optimizer.step()


def trained(policy: Policy, quick: bool) -> Policy:
    train_first_head(policy, 300 if quick else 1500)
    train_later_heads(policy, 100 if quick else 1000)
    return policy.eval()


def episode_return(policy, starts):
    return play(policy, starts)[0]


def visited(policy, episodes: int):
    return VIEWS[play(policy, some_starts(episodes))[2]]


def print_time_per_action(policies: dict[str, Policy]) -> None:
    print("\nActions a pass, return, successes, and time an action on ONNX Runtime")
    for name, timing in sec.measure(policies, VIEWS[:1]).items():
        for horizon in (1, HORIZON):
            returns, taken, _ = play(policies[name], TEST, horizon)
            time = 1e3 * timing.latency_ms * (taken / horizon).ceil().sum() / taken.sum()
            successes = (returns > 0).float().mean()
            print(f"{name:12}{horizon}{returns.mean():8.3f}{successes:6.0%}{time:8.1f} µs")


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    policy = trained(Policy(8 if quick else 16), quick)
    print("Paper: twice the speed at the same reward, with several actions a pass")

    data, distill_steps = partial(visited, episodes=10 if quick else 200), 30 if quick else 600
    result = sec.shrink(
        policy,
        data,
        methods="prune",
        params=SHARE,
        steps=distill_steps,
        metric=episode_return,
        eval_data=CHECK,
    )

    models = {"original": policy, "secateurs": result.model}
    if not quick:
        print_time_per_action(models)
        cut = models["magnitude"] = by_magnitude(policy, VIEWS[:2])
        models["magnitude, distilled"] = sec.distill(cut, policy, data, steps=distill_steps)
        models["from scratch"] = trained(widest(Policy, policy), quick)
    scores = compare(models, lambda each: episode_return(each, TEST), "Return")
    aimless = episode_return(lambda x: Categorical(torch.rand(len(x), HORIZON, 3)), TEST).mean()
    print(f"A random policy gets {aimless:.3f}")
    return scores | {"random": aimless.item()}


if __name__ == "__main__":
    run(main, __doc__)
