"""Classifiers are evolved for error and unfairness together (Zhang and others, 2021).

NSGA-II selects among networks that are mutated and briefly trained. One of them is then shrunk
under a budget that must hold for each race and sex. The population, the generations and the runs
are far fewer than the paper's, and a benefit is that of the predicted probability.

The data is the Adult table of Barry Becker and Ronny Kohavi, from the UCI Machine Learning
Repository, as one CSV file with a header and the columns `income`, `race`, `sex` and `split`.
"""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

import secateurs as sec
from examples.comparison import by_magnitude, compare, paired, run, size, widest

MUTATION, BRIEF_STEPS, MAX_DROP = 0.01, 5, 0.01


def generated(count: int = 6000) -> pd.DataFrame:
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(count, 4)), columns=[*"abcd"])
    table["sex"], table["race"] = random.choice([*"FM"], count), random.choice([*"XY"], count)
    score = table.a * table.b + table.c + (table.sex == "M") + random.normal(size=count) / 2
    splits = random.choice(["train", "train", "test"], count)
    return table.assign(income=np.where(score > 1, ">50K", "<=50K"), split=splits)


def split(table: pd.DataFrame) -> list[tuple]:
    """Features, labels and groups for training, for validation and for testing."""
    is_test = (table.split == "test").to_numpy(copy=True)
    is_validation = ~is_test & (np.arange(len(table)) % 4 == 0)
    features = table.drop(columns=["income", "split"])
    numbers = features.select_dtypes("number")
    features[numbers.columns] = (numbers - numbers[~is_test].mean()) / numbers[~is_test].std()
    x = torch.tensor(pd.get_dummies(features).to_numpy(np.float32))
    y, groups = torch.tensor(table.income.str.startswith(">").to_numpy(int)), table[["race", "sex"]]
    parts = ~is_test & ~is_validation, is_validation, is_test
    return [(x[rows], y[rows], groups[rows]) for rows in parts]


def network(inputs: int, width: int = 256) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, 2))


def trained(model: nn.Module, data: tuple, steps: int) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), 0.002, fused=True)
    for rows in torch.randint(len(data[0]), (steps, 256)):
        optimizer.zero_grad()
        F.cross_entropy(model(data[0][rows]), data[1][rows]).backward()
        optimizer.step()
    return model


def with_group_numbers(data: tuple) -> tuple:
    return *data[:2], torch.tensor(data[2].groupby(["race", "sex"]).ngroup().to_numpy())


@torch.no_grad()
def objectives(model: nn.Module, data: tuple) -> list[float]:
    """The squared error, and the entropy index of the benefits within groups and between them."""
    x, y, groups = data
    benefits = model(x).softmax(1)[:, 1] - y + 1
    means = (groups.bincount(benefits) / groups.bincount())[groups]
    whole, between = (
        each.var(correction=0) / benefits.mean() ** 2 / 2 for each in (benefits, means)
    )
    return [each.item() for each in ((benefits - 1).square().mean(), whole - between, between)]


def best_first(scores: np.ndarray) -> np.ndarray:
    """Order by Pareto rank, and within a rank by crowding distance."""
    beats = (scores[:, None] <= scores).all(2) & (scores[:, None] < scores).any(2)
    left, order = np.arange(len(scores)), []
    while len(left):
        front = left[~beats[np.ix_(left, left)].any(0)]
        room = np.zeros(len(front))
        for values in scores[front].T:
            ascending = np.sort(values)
            gaps = np.diff(np.pad(ascending, 1, constant_values=(-np.inf, np.inf)))
            room[values.argsort()] += (gaps[:-1] + gaps[1:]) / (np.ptp(values) or 1)
        order += [*front[np.argsort(-room)]]
        left = np.setdiff1d(left, front)
    return np.array(order)


def evolve(training: tuple, validation: tuple, goals: int, count: int, generations: int) -> list:
    """Select by the first `goals` objectives. The most accurate network comes first."""

    def child(parent: nn.Module, steps: int = BRIEF_STEPS) -> tuple:
        model = copy.deepcopy(parent)
        for each in model.parameters():
            each.data += MUTATION * torch.randn_like(each)
        return model, objectives(trained(model, training, steps), validation)[:goals]

    population = [child(network(training[0].shape[1]), 100) for _ in range(count)]
    for _ in range(generations):
        population += [child(model) for model, _ in population]
        order = best_first(np.array([scores for _, scores in population]))
        population = [population[number] for number in order[:count]]
    return [model for model, _ in sorted(population, key=lambda each: each[1][0])]


def hypervolumes(scores: np.ndarray) -> np.ndarray:
    """Of (runs, methods, networks, objectives): the share of the scaled cube that each beats."""
    low, high = scores.min((0, 1, 2)), scores.max((0, 1, 2))
    scaled, points = (scores - low) / (high - low), np.random.default_rng(0).random((20_000, 3))
    return (scaled[..., None, :] <= 1.1 * points).all(-1).any(2).mean(-1)


def main(quick: bool, data: Path | None = None) -> dict:
    torch.manual_seed(0)
    training, validation, test = split(pd.read_csv(data) if data else generated())
    runs, count, generations = (2, 4, 3) if quick else (5, 16, 30)
    selection, judged = with_group_numbers(validation), with_group_numbers(test)
    found = [
        [evolve(training, selection, goals, count, generations) for goals in (3, 1)]
        for _ in range(runs)
    ]
    scores = [[[objectives(x, judged) for x in each] for each in pair] for pair in found]
    print("Paper: a hypervolume of 0.0135 with all three objectives, and 0.0093 with error alone")
    print("Here, on another scale:", paired(*hypervolumes(np.array(scores)).T))

    model = found[0][0][0].eval()
    result = sec.shrink(
        model,
        training[0],
        methods="prune",
        max_drop=MAX_DROP,
        eval_data=validation[:2],
        subgroups=validation[2],
        target=sec.Target(batch_size=256),
    )
    print(result.report)

    models, share = {"original": model, "secateurs": result.model}, size(result.model) / size(model)
    if not quick:
        models["magnitude"] = by_magnitude(model, training[0][:2], share=share)
        small = widest(lambda width: network(training[0].shape[1], width), model, share)
        models["from scratch"] = trained(small, training, 2000)
    hits = pd.DataFrame({name: x(test[0]).argmax(1) == test[1] for name, x in models.items()})
    for column in ("race", "sex"):
        print(hits.groupby(test[2][column].to_numpy()).mean().round(4))
    scores = compare(models, lambda each: each(test[0]).argmax(1) == test[1], "Accuracy")
    return scores | {"majority": test[1].bincount().max().item() / len(test[1])}


if __name__ == "__main__":
    run(main, __doc__, data="the Adult table")
