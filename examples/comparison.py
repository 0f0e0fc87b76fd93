"""What the examples share: a shrunk model beside the usual ways to get one as small."""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from scipy import stats
from torch import nn

import secateurs as sec

SHARE = 0.25  # of the parameters, which every example keeps


def run(main: Callable[[bool], dict], description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="only show that it learns")
    torch.set_num_threads(1)  # these networks are too small to gain from more
    main(parser.parse_args().quick)


def size(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters())


def widest(build: Callable[[int], nn.Module], original: nn.Module) -> nn.Module:
    """The new network of the greatest width that is small enough."""
    width = 1
    while size(build(width + 1)) <= SHARE * size(original):
        width += 1
    return build(width)


def by_magnitude(model: nn.Module, inputs, forward=None) -> nn.Module:
    """The least cut of the smallest weights' units that is small enough."""
    low, high, best = 0.0, 1.0, None
    for _ in range(6):
        remove = (low + high) / 2
        cut = sec.prune(model, inputs, remove=remove, forward=forward).model
        if size(cut) <= SHARE * size(model):
            high, best = remove, cut
        else:
            low = remove
    return best


@torch.no_grad()
def compare(models: dict[str, nn.Module], score: Callable, metric: str) -> dict[str, float]:
    """Print each model's mean score, and its paired difference from the first model's."""
    scores = {name: np.asarray(score(model.eval()), float) for name, model in models.items()}
    first = next(iter(scores.values()))
    print(f"\n{metric}, on {len(first):,} held-out starts, with 95% intervals")
    for name, values in scores.items():
        gaps = values - first
        margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
        print(
            f"{name:24}{size(models[name]):8,} parameters{values.mean():12.4g}"
            f"{gaps.mean():+12.3g} ± {margin:.2g}"
        )
    return {name: values.mean() for name, values in scores.items()}
