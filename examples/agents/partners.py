"""A policy plays to a prediction of its partner (Keurulainen and others, 2021), and is shrunk.

The partner draws its actions from fixed odds, and matching one earns a reward. An LSTM estimates
those odds for a policy that was trained on the true ones. The baseline, RL2, is one recurrent
policy. Both learn by PPO with the same settings. The paper's gridworld is left out.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical

import secateurs as sec
from examples.comparison import SHARE, compare, descend, magnitude_rows, paired, run, widest

ROUNDS, ACTIONS, EPISODES, DISCOUNT, TRACE, TOLERANCE = 10, 5, 50, 0.99, 0.95, 0.005
MATCH, MISS = torch.tensor([[1, 0.8, 0.6, 0.4, 0.2], [-1, -0.7, -0.4, -0.1, 0]])

# With a constant bonus of 0.01 for entropy, both policies settle on the actions that risk least.
FIRST_BONUS = 0.2


class Games(NamedTuple):
    odds: Tensor  # (games, rounds, actions), and the same in each round
    moves: Tensor  # the partner's
    seen: Tensor  # its last move, and the time


def games(count: int, alpha: float) -> Games:
    odds = torch.tensor(np.random.dirichlet([alpha] * ACTIONS, count), dtype=torch.float32)
    moves, time = odds.multinomial(ROUNDS, True), torch.arange(ROUNDS).expand(count, -1) / ROUNDS
    last = F.pad(F.one_hot(moves[:, :-1], ACTIONS), (0, 0, 1, 0))
    return Games(odds[:, None].expand(-1, ROUNDS, -1), moves, torch.cat([last, time[..., None]], 2))


def rewards(actions: Tensor, moves: Tensor) -> Tensor:
    return MATCH[actions].where(actions == moves, MISS[actions])


def expected(odds: Tensor) -> Tensor:
    """The reward of each action."""
    return odds * MATCH + (1 - odds) * MISS


def dense(outputs: int) -> nn.Module:
    hidden = nn.Linear(ACTIONS + 1, 6), nn.Tanh(), nn.Linear(6, 16), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(16, outputs))


class Recurrent(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, width, batch_first=True)
        self.head = nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])


class Conditioned(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.predictor, self.policy = Recurrent(ACTIONS + 1, width, ACTIONS), dense(ACTIONS)

    def forward(self, seen: Tensor) -> Tensor:
        return self.policy(torch.cat([self.predictor(seen).softmax(2), seen[..., -1:]], 2))


def improve(policy, critic, optimizer, inputs, told, actions, earned, bonus: float) -> None:
    """Four epochs of PPO. The policy reads `inputs`, the critic `told`, and entropy has a bonus."""
    with torch.no_grad():
        before, values = Categorical(logits=policy(inputs)).log_prob(actions), critic(told)[..., 0]
        gains = earned + DISCOUNT * F.pad(values[:, 1:], (0, 1)) - values
        for t in range(ROUNDS - 1, 0, -1):
            gains[:, t - 1] += DISCOUNT * TRACE * gains[:, t]
        returns, gains = values + gains, (gains - gains.mean()) / (gains.std() + 1e-8)
    for _ in range(4):
        choice = Categorical(logits=policy(inputs), validate_args=False)
        ratio = (choice.log_prob(actions) - before).exp()
        gain = (
            torch.minimum(ratio * gains, ratio.clamp(0.8, 1.2) * gains) + bonus * choice.entropy()
        )
        descend(optimizer, F.mse_loss(critic(told)[..., 0], returns) - gain.mean())


def adam(*modules: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(nn.ModuleList(modules).parameters(), 0.01, fused=True)


def trained(model: Conditioned, alpha: float, iterations: int) -> Conditioned:
    critic = dense(1)
    optimizer, predictor_optimizer = adam(model.policy, critic), adam(model.predictor)
    for bonus in np.linspace(FIRST_BONUS, 0.01, iterations):
        odds, moves, seen = games(EPISODES, alpha)
        descend(predictor_optimizer, F.mse_loss(model.predictor(seen).softmax(2), odds))
        inputs = torch.cat([odds, seen[..., -1:]], 2)
        actions = Categorical(logits=model.policy(inputs)).sample()
        improve(
            model.policy, critic, optimizer, inputs, inputs, actions, rewards(actions, moves), bonus
        )
    return model.eval()


@torch.no_grad()
def play_rl2(policy: Recurrent, played: Games, greedy: bool) -> tuple[Tensor, Tensor]:
    """The inputs, which include its own last action and reward, and the actions."""
    own, state, rounds = torch.zeros(len(played.seen), ACTIONS + 1), None, []
    for seen, moves in zip(played.seen.unbind(1), played.moves.T, strict=True):
        inputs = torch.cat([seen, own], 1)
        x, state = policy.lstm(inputs[:, None], state)
        odds = policy.head(x[:, 0]).softmax(1)
        actions = odds.argmax(1) if greedy else odds.multinomial(1)[:, 0]
        own = torch.cat([F.one_hot(actions, ACTIONS), rewards(actions, moves)[:, None]], 1)
        rounds.append((inputs, actions))
    return tuple(torch.stack(each, 1) for each in zip(*rounds, strict=True))


def trained_rl2(alpha: float, iterations: int) -> Recurrent:
    policy, critic = Recurrent(12, 32, ACTIONS), Recurrent(12 + ACTIONS, 16, 1)
    optimizer = adam(policy, critic)
    for bonus in np.linspace(FIRST_BONUS, 0.01, iterations):
        inputs, actions = play_rl2(policy, played := games(EPISODES, alpha), greedy=False)
        told = torch.cat([inputs, played.odds], 2)
        improve(
            policy, critic, optimizer, inputs, told, actions, rewards(actions, played.moves), bonus
        )
    return policy


def in_last_round(actions: Tensor, played: Games) -> np.ndarray:
    return expected(played.odds[:, -1]).gather(1, actions[:, -1:])[:, 0].numpy()


@torch.no_grad()
def reward(model: Conditioned, played: Games) -> np.ndarray:
    return in_last_round(model(played.seen).argmax(2), played)


def best_possible(played: Games, alpha: float) -> float:
    counts = played.seen[..., :ACTIONS].cumsum(1) + alpha
    return in_last_round(expected(counts / counts.sum(2, True)).argmax(2), played).mean()


def check_claim(iterations: int) -> None:
    print("Paper: a tie with RL2 at alpha 0.01, and a higher reward at larger ones")
    for alpha in (0.01, 0.3, 1):
        test, ours, theirs = games(10_000, alpha), [], []
        for _ in range(5):
            ours += [reward(trained(Conditioned(), alpha, iterations), test).mean()]
            actions = play_rl2(trained_rl2(alpha, iterations), test, greedy=True)[1]
            theirs += [in_last_round(actions, test).mean()]
        print(f"Alpha {alpha}: {paired(ours, theirs)}, of at most {best_possible(test, alpha):.3f}")


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    np.random.seed(0)
    alpha, (iterations, steps) = 0.3, (300, 100) if quick else (500, 1000)
    if not quick:
        check_claim(iterations)
    model, data = trained(Conditioned(), alpha, iterations), games(5000, alpha).seen
    validation, test = games(10_000, alpha), games(10_000, alpha)

    # The smallest of these that keeps the reward on the validation games.
    share, small, target = 1, model, sec.Target(runtime="torch")
    for tried in (SHARE,) if quick else (SHARE, 0.1, 0.05, 0.03):
        cut = sec.shrink(
            model, data, methods="prune", params=tried, steps=steps, target=target
        ).model
        drop = (reward(model, validation) - reward(cut, validation)).mean()
        print(f"At {tried:.0%}, {cut.predictor.lstm.hidden_size} LSTM units lose {drop:.4f}")
        if tried == SHARE or drop <= TOLERANCE:
            share, small = tried, cut

    models = {"original": model, "secateurs": small}
    if not quick:
        models |= magnitude_rows(model, data[:2], data, steps, share=share)
        models["from scratch"] = trained(widest(Conditioned, model, share), alpha, iterations)
    scores = compare(models, lambda each: reward(each, test), "Reward in the last round")
    return scores | {"best possible": best_possible(test, alpha)}


if __name__ == "__main__":
    run(main, __doc__)
