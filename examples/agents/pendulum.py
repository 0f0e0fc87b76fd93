"""An integrated actor-critic swings a pendulum up (Zheng, Kurt and Wang, 2021), and is shrunk.

Actor and critic share a trunk and one loss. The actor is shrunk on the states that it visits.
"""

import copy
from functools import partial

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
from stable_baselines3 import TD3
from stable_baselines3.common.noise import NormalActionNoise
from torch import nn

import secateurs as sec
from examples.comparison import SHARE, by_magnitude, compare, run, widest

TORQUE, EPISODE, RANDOM_STEPS, TARGET_RETURN = 2, 200, 1000, -200
CHECKED_EVERY = 1000  # steps


def encoder(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 2 * width), nn.Hardswish(), nn.Linear(2 * width, width))


class Actor(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encode = encoder(3, width)
        self.trunk = nn.ModuleList([nn.Linear(width, width), nn.Linear(2 * width, 2 * width)])
        self.decode = nn.Sequential(
            nn.Linear(4 * width, 2 * width), nn.Hardswish(), nn.Linear(2 * width, 1), nn.Tanh()
        )

    def features(self, x):
        for layer in self.trunk:
            x = torch.cat([x, F.hardswish(layer(x))], 1)
        return x

    def forward(self, state):
        return self.decode(self.features(self.encode(state)))


class ActorCritic(nn.Module):
    def __init__(self, actor: Actor) -> None:
        super().__init__()
        width = actor.trunk[0].in_features
        self.actor, self.encode = actor, encoder(1, width)
        bounded = nn.utils.parametrizations.spectral_norm(nn.Linear(4 * width, 2 * width))
        self.decode = nn.Sequential(bounded, nn.Hardswish(), nn.Linear(2 * width, 1))

    def value(self, state, action):
        return self.decode(self.actor.features(self.actor.encode(state) + self.encode(action)))


def noised(action, spread: float):
    """An action that leaves its range is drawn anew."""
    action = action + spread * torch.randn_like(action)
    return action.where(action.abs() <= 1, 2 * torch.rand_like(action) - 1)


def integrated_loss(model: ActorCritic, frozen: ActorCritic, batch, trust: float):
    """With the error of the critic, from which the trust in it follows."""
    state, action, reward, after = batch.split([3, 1, 1, 3], 1)
    with torch.no_grad():
        best, former = frozen.actor(after), frozen.actor(state)
        wanted = (
            reward + 0.99 * (frozen.value(after, best) + frozen.value(after, noised(best, 0.4))) / 2
        )
    error, chosen = F.huber_loss(model.value(state, action), wanted), model.actor(state)
    # By the frozen critic, or the shared trunk could simply inflate the value.
    gain = frozen.value(state, chosen).mean()
    return error - trust / 2 * gain + (1 - trust) * F.huber_loss(chosen, former), error.item()


def learn(actor: Actor, steps: int):
    """In place. Yields after every `CHECKED_EVERY` steps."""
    model, world, memory = ActorCritic(actor), gymnasium.make("Pendulum-v1"), torch.empty(steps, 8)
    frozen = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer, trust = torch.optim.Adam(model.parameters(), 1e-3, fused=True), 0.5
    for step in range(steps):
        if step % EPISODE == 0:
            state = torch.tensor(world.reset(seed=step)[0])
        with torch.no_grad():
            action = noised(actor(state[None])[0], 0.2 if step >= RANDOM_STEPS else 100)
        after, reward, *_ = world.step(TORQUE * action.numpy())
        memory[step] = torch.cat([state, action, torch.tensor([reward / 8, *after])])
        state = torch.tensor(after)
        if step >= RANDOM_STEPS:
            batch = memory[torch.randint(step + 1, (128,))]
            loss, error = integrated_loss(model, frozen, batch, trust)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            trust += 0.01 * (np.exp(-(error**2)) - trust)
            if step % 128 == 0 and trust > 0.1:
                frozen.load_state_dict(model.state_dict())
        if (step + 1) % CHECKED_EVERY == 0:
            yield


def learn_td3(agent: TD3, steps: int):
    for _ in range(steps // CHECKED_EVERY):
        yield agent.learn(CHECKED_EVERY, reset_num_timesteps=False)


@torch.no_grad()
def play(policy, seeds):
    """The return from each start, and all the states on the way."""
    worlds = gymnasium.make_vec("Pendulum-v1", len(seeds))
    states, total = [torch.tensor(worlds.reset(seed=[*map(int, seeds)])[0])], 0
    for _ in range(EPISODE):
        state, reward, *_ = worlds.step(TORQUE * policy(states[-1]).numpy())
        states.append(torch.tensor(state))
        total += reward
    return total, torch.cat(states)


def episode_return(policy, seeds):
    return play(policy, seeds)[0]


def visited(policy, episodes: int):
    return play(policy, np.random.randint(10**6, 10**7, episodes))[1]


def steps_to_target(policy, learning) -> int | None:
    for checks, _ in enumerate(learning, 1):
        if episode_return(policy, range(1, 31)).mean() >= TARGET_RETURN:
            return checks * CHECKED_EVERY
    return None


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    steps, actor = 4000 if quick else 10_000, Actor()
    ours = steps_to_target(actor, learning := learn(actor, steps))
    list(learning)
    if not quick:
        noise = NormalActionNoise(np.zeros(1), np.full(1, 0.2))
        options = {"learning_starts": RANDOM_STEPS, "action_noise": noise, "batch_size": 128}
        agent = TD3("MlpPolicy", "Pendulum-v1", seed=0, device="cpu", **options)
        theirs = steps_to_target(agent.actor, learn_td3(agent, steps))
        print(f"Paper: a return of {TARGET_RETURN} in fewer steps than TD3")
        print(f"Here: {ours} steps, and TD3 {theirs}")

    data, distill_steps = partial(visited, episodes=2 if quick else 30), 90 if quick else 1000
    result = sec.shrink(
        actor,
        data,
        methods="prune",
        params=SHARE,
        steps=distill_steps,
        metric=episode_return,
        eval_data=range(101, 111 if quick else 151),
    )
    print(f"The shrunk actor is {result.report.to_dict()['speedup']:.2f}x as fast")

    models, test = {"original": actor, "secateurs": result.model}, range(10**7, 10**7 + 200)
    if not quick:
        cut = models["magnitude"] = by_magnitude(actor, torch.zeros(2, 3))
        models["magnitude, distilled"] = sec.distill(cut, actor, data, steps=distill_steps)
        models["from scratch"] = widest(Actor, actor)
        list(learn(models["from scratch"], steps))
    test = test[:30] if quick else test
    scores = compare(models, lambda each: episode_return(each, test), "Return")
    aimless = episode_return(lambda state: 2 * torch.rand(len(state), 1) - 1, test).mean()
    print(f"A random policy gets {aimless:.0f}")
    return scores | {"random": aimless}


if __name__ == "__main__":
    run(main, __doc__)
