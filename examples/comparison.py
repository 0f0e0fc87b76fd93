"""What the examples share: a shrunk model beside the usual ways to get one as small."""

import argparse
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from torch import nn

import secateurs as sec

SHARE = 0.25  # of the parameters, which an example keeps unless it says otherwise


def run(main: Callable[..., dict], description: str, **files: str) -> None:
    """`files` describes each file that the example reads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="only show that it learns")
    for name, what in files.items():
        parser.add_argument(name, nargs="?", type=Path, help=f"{what}; by default it is made up")
    torch.set_num_threads(1)  # these networks are too small to gain from more
    main(**vars(parser.parse_args()))


def size(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters())


def widest(
    build: Callable[[int], nn.Module], original: nn.Module, share: float = SHARE
) -> nn.Module:
    """The new network of the greatest width that is small enough."""
    width = 1
    while size(build(width + 1)) <= share * size(original):
        width += 1
    return build(width)


def by_magnitude(model: nn.Module, inputs, forward=None, share: float = SHARE) -> nn.Module:
    """The least cut of the smallest weights' units that is small enough."""
    low, high, best = 0.0, 1.0, None
    for _ in range(6 if share >= SHARE else 10):
        remove = (low + high) / 2
        cut = sec.prune(model, inputs, remove=remove, forward=forward).model
        if size(cut) <= share * size(model):
            high, best = remove, cut
        else:
            low = remove
    return best


def magnitude_rows(model: nn.Module, inputs, data, steps: int, forward=None, share=SHARE) -> dict:
    """Magnitude pruning, before and after as much distillation as `shrink` had."""
    cut = by_magnitude(model, inputs, forward, share)
    distilled = sec.distill(cut, model, data, steps=steps, forward=forward)
    return {"magnitude": cut, "magnitude, distilled": distilled}


def tuned(train: Callable, settings: Sequence, validate: Callable, seeds: int = 3) -> list:
    """One model for each seed, from `train(setting)`. The first seed chooses the setting."""

    def seeded(setting, seed: int):
        torch.manual_seed(seed)
        np.random.seed(seed)
        return train(setting)

    tried = [seeded(each, 0) for each in settings]
    scores = [float(np.mean(validate(each))) for each in tried]
    best = np.argmax(scores)
    print(
        "Tried", ", ".join(f"{x}: {score:.4g}" for x, score in zip(settings, scores, strict=True))
    )
    return [tried[best], *(seeded(settings[best], seed) for seed in range(1, seeds))]


def means(models: Sequence, score: Callable) -> list[float]:
    return [float(np.mean(score(each))) for each in models]


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = (each for pair in pairwise(widths) for each in (nn.Linear(*pair), activation()))
    return nn.Sequential(*layers)[:-1]


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor, clip: float = 0) -> None:
    optimizer.zero_grad()
    loss.backward()
    for group in optimizer.param_groups if clip else ():
        nn.utils.clip_grad_norm_(group["params"], clip, foreach=True)
    optimizer.step()


def jackknifed(counts: np.ndarray, statistic: Callable) -> np.ndarray:
    """One value for each row of counts, with the mean and the error of a statistic of their sum.

    This lets a figure such as F1, which is no mean, be compared as one.
    """
    total = counts.sum(0)
    without = np.array([statistic(total - each) for each in counts])
    return statistic(total) + (len(counts) - 1) * (without.mean() - without)


def half_width(gaps) -> float:
    """Of the 95% interval of their mean."""
    return stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)


def paired(method, baseline) -> str:
    method, baseline = np.asarray(method, float), np.asarray(baseline, float)
    gaps = method - baseline
    difference = f"{gaps.mean():+.3g} ± {half_width(gaps):.2g}"
    return f"{method.mean():.4g} against {baseline.mean():.4g} ({difference})"


@torch.no_grad()
def compare(models: dict[str, nn.Module], score: Callable, metric: str) -> dict[str, float]:
    """Print each model's mean score, and its paired difference from the first model's."""
    scores = {name: np.asarray(score(model.eval()), float) for name, model in models.items()}
    first = next(iter(scores.values()))
    print(f"\n{metric}, on {len(first):,} held-out examples, with 95% intervals")
    for name, values in scores.items():
        gaps = values - first
        print(
            f"{name:24}{size(models[name]):8,} parameters{values.mean():12.4g}"
            f"{gaps.mean():+12.3g} ± {half_width(gaps):.2g}"
        )
    return {name: values.mean() for name, values in scores.items()}
