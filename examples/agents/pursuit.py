"""Three predators learn to trap a prey by DDPG with a potential field (Zhou and others, 2021).

Each actor climbs its critic and a field that points to the prey. The prey flees by a fixed rule,
where the paper's has learned. Beside the paper's two baselines, we try heading straight for the
prey. The three actors are then shrunk as one module, on the states that they meet together.
"""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import SHARE, compare, descend, magnitude_rows, paired, run, widest

EPISODE, CONTACT, WORLDS, MEMORY, BATCH, WARM_UP = 200, 0.07, 64, 300_000, 256, 500
TOP_SPEED, ARENA = torch.tensor([[0.5, 0.5, 0.5, 0.7], [1, 1, 1, 0.7]])[..., None]
OTHERS = torch.tensor([[1, 2, 3], [0, 2, 3], [0, 1, 3]])  # whom each predator sees; 3 is the prey


def starts(count: int, random: torch.Generator | None = None) -> Tensor:
    """(worlds, 4 bodies, position and velocity)."""
    return F.pad(2 * torch.rand(count, 4, 2, generator=random) - 1, (0, 2))


def observed(bodies: Tensor) -> Tensor:
    offsets = (bodies[:, OTHERS, :2] - bodies[:, :3, None, :2]).flatten(2)
    return torch.cat([bodies[:, :3], bodies[:, 3:, 2:].expand(-1, 3, -1), offsets], 2)


def to_prey(seen: Tensor) -> Tensor:
    return seen[..., -2:]


def moved(bodies: Tensor, actions: Tensor, random=None) -> tuple[Tensor, Tensor]:
    """The bodies a step later, and whether the prey is then caught."""
    places, velocities = bodies.split(2, 2)
    offsets = places[:, :, None] - places[:, None]
    distances, away = offsets.norm(dim=3, keepdim=True), F.normalize(offsets, dim=3)
    flight = ((2 - distances).relu() * away)[:, 3].sum(1, True)
    flight += torch.rand(flight.shape, generator=random) - 0.5
    push = torch.cat([actions, F.normalize(flight, torch.inf, 2)], 1)
    push += (0.1 * F.softplus((CONTACT - distances) / 0.001) * away).sum(2)
    velocities = 0.75 * velocities + 0.1 * push
    velocities /= (velocities.norm(dim=2, keepdim=True) / TOP_SPEED).clamp(min=1)
    places = (places + 0.1 * velocities).clamp(-ARENA, ARENA)
    is_caught = ((places[:, :3] - places[:, 3:]).norm(dim=2) < CONTACT).all(1)
    return torch.cat([places, velocities], 2), is_caught


class Team(nn.Module):
    """One network for each predator: the actors, or with 14 inputs and one output the critics."""

    def __init__(self, width: int = 128, inputs: int = 12, outputs: int = 2) -> None:
        super().__init__()
        self.members = nn.ModuleList(
            nn.Sequential(
                *(
                    nn.Linear(inputs, width),
                    nn.LeakyReLU(),
                    nn.Linear(width, width),
                    nn.LeakyReLU(),
                ),
                *(nn.Linear(width, outputs), nn.Tanh() if outputs > 1 else nn.Identity()),
            )
            for _ in range(3)
        )

    def forward(self, *parts: Tensor) -> Tensor:
        x = torch.cat(parts, 2)
        return torch.stack([member(x[:, n]) for n, member in enumerate(self.members)], 1)


def field(seen: Tensor, actions: Tensor) -> Tensor:
    slack = (actions.square().sum(2) - 1).clamp(max=0).square()
    return -to_prey(seen).norm(dim=2) * (1 - F.cosine_similarity(actions, to_prey(seen), 2) + slack)


def progress(seen: Tensor, after: Tensor) -> Tensor:
    closer = to_prey(seen).norm(dim=2) - to_prey(after).norm(dim=2)
    return closer * F.cosine_similarity(after[..., 2:4], to_prey(after), 2).abs()


def trained(actors: Team, steps: int, field_weight: float = 0.2, shaped: bool = False) -> Team:
    critics = Team(inputs=14, outputs=1)
    learning = nn.ModuleList([actors, critics])
    slow_actors, slow_critics = slow = copy.deepcopy(learning).requires_grad_(False)
    actors_optimizer, critics_optimizer = (
        torch.optim.Adam([{"params": x.parameters()} for x in team.members], 1e-3, fused=True)
        for team in learning
    )
    follow = torch.optim.swa_utils.get_ema_multi_avg_fn(0.99)
    bodies, ages, memory = starts(WORLDS), torch.zeros(WORLDS), torch.zeros(MEMORY, 3, 28)
    for step in range(steps):
        seen = observed(bodies)
        with torch.no_grad():
            actions = (actors(seen) + 0.3 * torch.randn(WORLDS, 3, 2)).clamp(-1, 1)
        bodies, is_caught = moved(bodies, actions)
        after, ended = observed(bodies), is_caught[:, None].expand(-1, 3).float()
        outcome = torch.stack([10 * ended + shaped * progress(seen, after), ended], 2)
        rows = (step * WORLDS + torch.arange(WORLDS)) % MEMORY
        memory[rows] = torch.cat([seen, actions, after, outcome], 2)
        ages = (ages + 1) % EPISODE * ~is_caught
        bodies = bodies.where(ages[:, None, None] > 0, starts(WORLDS))
        if step < WARM_UP:
            continue
        batch = memory[torch.randint(min(step * WORLDS, MEMORY), (BATCH,))]
        seen, actions, after, reward, ended = batch.split([12, 2, 12, 1, 1], 2)
        wanted = reward + 0.99 * (1 - ended) * slow_critics(after, slow_actors(after))
        descend(critics_optimizer, 3 * F.mse_loss(critics(seen, actions), wanted), clip=0.5)
        chosen = actors(seen)
        value = critics.requires_grad_(False)(seen, chosen)[..., 0]
        gain = (1 - field_weight) * value + field_weight * field(seen, chosen)
        descend(actors_optimizer, -3 * gain.mean(), clip=0.5)
        critics.requires_grad_(True)
        follow([*slow.parameters()], [*learning.parameters()], step)
    return actors.eval()


@torch.no_grad()
def play(actors, episodes: int, seed: int | None = None) -> tuple[Tensor, Tensor]:
    """The steps to each capture, or `EPISODE` without one, and what was seen until then."""
    random = None if seed is None else torch.Generator().manual_seed(seed)
    bodies, steps, states = starts(episodes, random), torch.full([episodes], float(EPISODE)), []
    for step in range(1, EPISODE):
        seen = observed(bodies)
        states.append(seen[steps == EPISODE])
        bodies, is_caught = moved(bodies, actors(seen), random)
        steps[is_caught & (steps == EPISODE)] = step
    return steps, torch.cat(states)


def visited(actors: Team, episodes: int) -> Tensor:
    return play(actors, episodes)[1]


def straight(seen: Tensor) -> Tensor:
    return F.normalize(to_prey(seen), torch.inf, 2)


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    steps, distill_steps = (8000, 500) if quick else (12_000, 2000)

    def steps_taken(actors):
        return play(actors, 500, seed=0)[0].numpy()

    def captures(actors):
        return 1.0 * (steps_taken(actors) < EPISODE)

    model = trained(Team(), steps)
    if not quick:
        print("Paper: captures in 99.6 to 100%, where DDPG has none and a shaped reward is slower")
        others = {"DDPG": trained(Team(), steps, 0), "shaped": trained(Team(), steps, 0, True)}
        for name, other in (others | {"heading straight": straight}).items():
            print(f"Against {name}, captures:", paired(captures(model), captures(other)))
            print("  steps:", paired(steps_taken(model), steps_taken(other)))

    data = partial(visited, episodes=20 if quick else 200)
    result = sec.shrink(model, data, methods="prune", params=SHARE, steps=distill_steps)
    print(result.report)

    models = {"original": model, "secateurs": result.model}
    if not quick:
        models |= magnitude_rows(model, observed(starts(2)), data, distill_steps)
        models["from scratch"] = trained(widest(Team, model), steps)
    compare(models, steps_taken, "Steps to a capture")
    return compare(models, captures, "Captures")


if __name__ == "__main__":
    run(main, __doc__)
