"""Jobs whose best answer is known, on made-up machines with noise and plateaus."""

import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from machines import Machine
from nets import mlp, shrink
from torch import nn

import secateurs as sec
from secateurs._audit.costs.timed import count_macs
from secateurs._data.calls import as_call

# ResNet-50's measured speed-ups over its uncut int8 file, by the side of the image. It gains
# nothing below 96 pixels.
RESNET_50 = {72: 3.14, 88: 3.07, 96: 3.48, 112: 2.94, 128: 2.36, 136: 2.04, 152: 1.67, 184: 1.32}
RESNET_50 |= {208: 1.13, 224: 1}
UNITS = 256


@dataclass(frozen=True)
class Outcome:
    too_deep: int  # the rungs between the result and the best one that truly meets the budget
    excess_loss: float  # its loss over that one's
    shortfall: float  # the share by which its true speed is below the budget
    timings: int


def _outcome(machine, budget, shares, losses, found):
    """`shares` and `losses` are those of all the configs, from the deepest cut up."""
    speedups = np.array([*map(machine.true_speedup, shares)])
    best = np.flatnonzero(speedups >= budget).max()
    shortfall = max(1 - speedups[found] / budget, 0)
    return Outcome(best - found, losses[found] / losses[best], shortfall, len(machine.timed))


def _shrunk(*arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        try:
            return shrink(*arguments, **options)
        except sec.BudgetError as error:
            return error.best


def resizing(patch, seed, noise):
    """Rungs are 8 pixels apart, and their times are ResNet-50's."""
    torch.manual_seed(0)
    edges, last = nn.Conv2d(1, 2, 3, padding=1, bias=False), nn.Linear(2, 1)
    edges.weight.data -= edges.weight.data.mean((2, 3), keepdim=True)  # A resize steepens them.
    last.weight.data.fill_(1), last.bias.data.fill_(0.2)
    model = nn.Sequential(edges, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), last)
    images = F.interpolate(torch.randn(8, 1, 8, 8), size=224, mode="bicubic")

    machine, sides = Machine(patch, noise=noise, seed=seed), np.arange(72, 225, 8)
    machine.by_macs = True
    machine.curve = lambda x: 1 / np.interp(224 * x**0.5, [*RESNET_50], [*RESNET_50.values()])
    budget = np.random.default_rng([seed, 1]).uniform(1.8, 3.2)
    small = _shrunk(model, images, speedup=budget, methods="resolution").model
    after, before = (count_macs(x, as_call(images[:1], model, None)) for x in (small, model))
    found = np.abs(sides - 224 * (after / before) ** 0.5).argmin()
    return _outcome(machine, budget, (sides / 224) ** 2, (224 / sides - 1) ** 2, found)


def pruning(patch, seed, noise):
    """Units come in tiers, so the loss has cliffs. Time is flat over a part of the widths."""
    torch.manual_seed(0)
    model, strengths = mlp(UNITS, UNITS, UNITS), torch.arange(UNITS) // 32
    strengths = 0.5 ** strengths.float()
    model[0].weight.data, model[2].weight.data = torch.eye(UNITS), torch.diag(strengths**0.75)
    model[0].bias.data.fill_(5), model[2].bias.data.copy_(-5 * strengths**0.75)

    machine, random = Machine(patch, 1, noise, seed), np.random.default_rng([seed, 1])
    start = random.uniform(0.25, 0.5)
    machine.curve = lambda x: np.interp(x, [0, start, start + 0.2, 1], [0, start, start, 1])
    budget, widths = random.uniform(1.5, 3), np.arange(4, UNITS + 1, 4)
    small = _shrunk(model, torch.randn(1000, UNITS), speedup=budget, methods="prune").model
    losses = (strengths**1.5).flip(0).cumsum(0).flip(0)
    losses = np.append(losses / losses[0], 0)[widths] + 1e-3  # Less than this matters to nobody.
    found = np.abs(widths - small[0].out_features).argmin()
    return _outcome(machine, budget, widths / UNITS, losses, found)


def outcomes(job, seeds, noise):
    found = []
    for seed in range(seeds):
        with pytest.MonkeyPatch.context() as patch:
            found.append(job(patch, seed, noise))
    return found


def summary(found):
    return {
        "two rungs too deep": np.mean([each.too_deep >= 2 for each in found]),
        "twice the loss": np.mean([each.excess_loss > 2 for each in found]),
        "mean excess loss": np.exp(np.mean([np.log(each.excess_loss) for each in found])),
        "over 3% too slow": np.mean([each.shortfall > 0.03 for each in found]),
        "timings": np.mean([each.timings for each in found]),
    }
