"""Shrink the actor of a Stable-Baselines3 policy, and put it back so that `predict` works."""

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from torch import nn
from torch.distributions import Categorical

import secateurs as sec
from examples.comparison import SHARE, run, size


def play(act, seeds):
    """The return from each start, and all the states on the way."""
    world, returns, states = gymnasium.make("CartPole-v1"), [], []
    for seed in seeds:
        state, total, is_over = world.reset(seed=int(seed))[0], 0, False
        while not is_over:
            states.append(state)
            state, reward, fell, timed_out, _ = world.step(act(state))
            total, is_over = total + reward, fell or timed_out
        returns.append(total)
    return np.array(returns), np.array(states)


def visited(actor: nn.Module):
    seeds = np.random.randint(10**6, 10**7, 8)
    return play(lambda state: actor(torch.tensor(state)).argmax().item(), seeds)[1]


def main(quick: bool) -> dict:
    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=512, seed=0, device="cpu")
    policy = agent.learn(2000 if quick else 20_000).policy

    def mean_return() -> float:
        seeds = range(1, 4 if quick else 101)
        return play(lambda state: agent.predict(state, deterministic=True)[0], seeds)[0].mean()

    # The critic only serves training, so it is left out of the count.
    actor, before = nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net), mean_return()
    result = sec.shrink(
        actor,
        visited,
        methods="prune",
        params=SHARE,
        forward=lambda actor, x: Categorical(logits=actor(x)),
    )
    policy.mlp_extractor.policy_net, policy.action_net = result.model

    after = mean_return()
    print(
        f"{size(actor):,} parameters get {before:.1f}, and {size(result.model):,} get {after:.1f}"
    )
    return {"original": before, "secateurs": after, "share": size(result.model) / size(actor)}


if __name__ == "__main__":
    run(main, __doc__)
