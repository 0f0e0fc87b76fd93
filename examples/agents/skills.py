"""A manager notices that it lacks a skill, and acquires it (Holas and Farkaš, 2021).

It carries coins from C to D, by single moves and by skills that lead to the numbered cells. No
skill leads to the coins. Halfway through training, the sequence of its choices that is most above
chance becomes the task of a new skill. The map is smaller than the paper's and its coins never run
out. The manager learns by PPO and skills are tables. The manager is then shrunk.
"""

import copy
from collections import Counter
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
    mlp,
    paired,
    run,
    tuned,
    widest,
)

MAP = """
###################
#.....#.....#.....#
#..D.....1.....2..#
#.....#.....#.....#
###.#####.#########
#.....#.....#.....#
#..3..#..4.5......#
#.....#.....#.C...#
###################
"""
CELLS, WIDTH = np.array([*MAP.replace("\n", "")]), len(MAP.split()[0])
STATES = np.arange(2 * len(CELLS))  # In the second half, the agent carries a coin.
PLACES, STARTS = STATES % len(CELLS), np.flatnonzero(CELLS == ".")
EPISODE, WORLDS, DISCOUNT, LONGEST, PATIENCE = 40, 128, 0.9, 4, 40


def moves() -> tuple[np.ndarray, np.ndarray]:
    """For each state and move, the next state and the reward."""
    wanted = (PLACES[:, None] + [1, -1, WIDTH, -WIDTH]) % len(CELLS)
    places, carries = np.where(CELLS[wanted] == "#", PLACES[:, None], wanted), len(CELLS) <= STATES
    rewards = carries[:, None] & (CELLS[places] == "D")
    return places + len(CELLS) * (carries[:, None] & ~rewards | (CELLS[places] == "C")), rewards


AFTER, REWARDS = moves()


def outcome(policy: np.ndarray, is_end: np.ndarray, patience: int = PATIENCE) -> np.ndarray:
    """Where a skill leaves the agent from each state, and the coins that it has delivered."""
    states, coins = STATES, 0
    for _ in range(patience):
        coins += REWARDS[states, policy[states]] & ~is_end[states]
        states = np.where(is_end[states], states, AFTER[states, policy[states]])
    return np.array([states, coins])


def learned_skill(starts: np.ndarray, is_end: np.ndarray) -> np.ndarray:
    """By Q-learning on random walks, with a reward only at the end."""
    values, states = np.zeros(AFTER.shape), np.random.choice(starts, 256)
    for _ in range(600):
        after = AFTER[states, actions := np.random.randint(4, size=len(states))]
        values[states, actions] = np.where(is_end[after], 1, DISCOUNT * values[after].max(1))
        states = np.where(is_end[after], np.random.choice(starts, len(states)), after)
    return outcome(values.argmax(1), is_end)


def skill_to(mark: str) -> np.ndarray:
    return learned_skill(STATES[CELLS[PLACES] != "#"], CELLS[PLACES] == mark)


def missing_skill(states, actions, coins) -> tuple[np.ndarray, int]:
    """The new skill, and the first choice of the sequence that it replaces.

    No state shows a delivered coin, so a sequence that delivers one cannot be a skill's task.
    """
    chances, scores = np.bincount(actions.ravel()) / actions.size, {}
    for length in range(2, LONGEST + 1):
        windows, paid = (sliding_window_view(each, length, 0) for each in (actions, coins))
        for sequence, count in Counter(map(tuple, windows[~paid.any(2)].tolist())).most_common(3):
            scores[sequence] = count / (windows[..., 0].size * chances[[*sequence]].prod())
    best = max(scores, key=scores.get)
    is_best = (sliding_window_view(actions, len(best), 0) == best).all(2)
    ends = states[len(best) :][is_best]
    return learned_skill(states[: -len(best)][is_best], np.isin(STATES, ends)), best[0]


def seen(states) -> Tensor:
    states = torch.as_tensor(states)
    parts = (states % WIDTH, WIDTH), (states % len(CELLS) // WIDTH, 9), (states // len(CELLS), 2)
    return torch.cat([F.one_hot(*each) for each in parts], -1).float()


@torch.no_grad()
def play(manager, skills: np.ndarray, seeds) -> list[np.ndarray]:
    random = np.random.default_rng([*seeds])
    states, actions, coins = [random.choice(STARTS, len(seeds))], [], []
    scores = manager(seen(STATES)).numpy()
    for _ in range(EPISODE):
        actions.append(
            (scores[states[-1]] + random.gumbel(size=(len(seeds), len(skills)))).argmax(1)
        )
        after, delivered = skills[actions[-1], :, states[-1]].T
        states.append(after), coins.append(delivered)
    return [*map(np.array, (states, actions, coins))]


def delivered(manager, seeds, skills: np.ndarray) -> np.ndarray:
    return play(manager, skills, seeds)[2].sum(0)


def visited(manager, skills: np.ndarray) -> Tensor:
    return seen(play(manager, skills, np.random.randint(10**6, size=WORLDS))[0][:8].ravel())


def network(width: int = 64, skills: int = 10) -> nn.Sequential:
    return mlp(WIDTH + 11, width, width, skills, activation=nn.Tanh)


def improve(manager: nn.Module, skills: np.ndarray, rounds: int, rate: float) -> None:
    optimizer, values = torch.optim.Adam(manager.parameters(), rate), np.zeros(len(STATES))
    for _ in range(rounds):
        states, actions, coins = play(manager, skills, np.random.randint(10**6, size=WORLDS))
        before, after, counts = (
            states[:-1].ravel(),
            states[1:].ravel(),
            np.bincount(states[:-1].ravel(), None, len(STATES)),
        )
        for _ in range(20):
            gains = coins.ravel() + DISCOUNT * values[after] - values[before]
            values += np.bincount(before, gains, len(STATES)) / counts.clip(1)
        gains, first = torch.tensor(gains / (gains.std() + 1e-3)), None
        for _ in range(4):
            logs = manager(seen(STATES)).log_softmax(1)
            chosen, entropy = logs[before, actions.ravel()], -(logs.exp() * logs).sum(1)[before]
            ratio = (chosen - (first := chosen.detach() if first is None else first)).exp()
            gain = torch.minimum(ratio * gains, ratio.clamp(0.8, 1.2) * gains)
            descend(optimizer, -(gain + 0.05 * entropy).mean())


def trained(
    addition: str, rounds: int, rate: float, width: int = 64
) -> tuple[nn.Module, np.ndarray]:
    """The manager and its skills. A new skill starts with the weights of that first choice."""
    single = [outcome(np.full(len(STATES), move), STATES < 0, 1) for move in range(4)]
    skills, manager = np.array([*single, *map(skill_to, "D12345")]), network(width)
    improve(manager, skills, rounds, rate)
    if addition != "no":
        new, first = missing_skill(*play(manager, skills, range(WORLDS)))
        if addition == "ideal":
            new, first = skill_to("C"), len(skills) - 1
        elif addition == "random":
            new = outcome(np.random.randint(4, size=len(STATES)), STATES < 0)
        skills, head = np.array([*skills, new]), copy.deepcopy(manager[-1].state_dict())
        manager[-1] = nn.Linear(width, len(skills))
        manager[-1].load_state_dict({k: torch.cat([x, x[first, None]]) for k, x in head.items()})
    improve(manager, skills, rounds, rate)
    return manager.eval(), skills


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    np.random.seed(0)
    rounds, distill_steps, test = 150, 200 if quick else 1000, range(1000, 1500)

    def coins(seeds, system: tuple) -> np.ndarray:
        return delivered(system[0], seeds, system[1])

    if quick:
        manager, skills = trained("acquired", rounds, 3e-3)
    else:
        validate, score = partial(coins, range(200)), partial(coins, test)
        kinds, rates = ("acquired", "no", "random", "ideal"), (1e-3, 3e-3, 1e-2)
        found = {x: tuned(partial(trained, x, rounds), rates, validate, 8) for x in kinds}
        print("Paper: 5.6 coins against 4.4, which is 73% of what an ideal skill adds")
        for name in kinds[1:]:
            pair = (means(found[each], score) for each in ("acquired", name))
            print(f"Against {name} skill:", paired(*pair))
        manager, skills = found["acquired"][0]

    data, metric = partial(visited, skills=skills), partial(delivered, skills=skills)
    options = {"steps": distill_steps, "metric": metric, "eval_data": range(200)}
    result = sec.shrink(manager, data, methods="prune", params=SHARE, **options)
    models = {"original": manager, "secateurs": result.model}
    if not quick:
        models |= magnitude_rows(manager, seen(STATES[:2]), data, distill_steps)
        small = models["from scratch"] = widest(partial(network, skills=len(skills)), manager)
        improve(small, skills, 2 * rounds, 3e-3)
    return compare(models, partial(metric, seeds=test), "Coins in an episode")


if __name__ == "__main__":
    run(main, __doc__)
