"""Typical examples first, and repeated (Krysińska, Morzy and Kajdanowicz, 2021).

An example is typical if many others are more similar to it than the average pair is. The paper's
best schedule, *repeat until remember*, grows one batch from the most typical examples to all. Its
data are small tables and its model is linear. Here they are 1,000 bags of words, and a network
with a hidden layer, which is then shrunk. The control grows its batch in a random order.

The sentences are the Stanford Sentiment Treebank (Socher and others, 2013), as two .tsv files with
the columns `sentence` and `label`.
"""

import copy
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import (
    SHARE,
    by_magnitude,
    compare,
    descend,
    means,
    mlp,
    paired,
    run,
    tuned,
    widest,
)

EXAMPLES, WORDS, BATCH, GROWTH, EPOCHS = 1000, 1000, 32, 4, 8
SCHEDULES = "shuffled", "ordered", "repeated", "growing", "growing at random"


def read(file: Path | None) -> pd.DataFrame:
    if file:
        return pd.read_csv(file, sep="\t", quoting=3)
    labels = np.random.randint(2, size=2 * EXAMPLES)
    words = np.random.randint(60, size=(len(labels), 8)) + 20 * labels[:, None]
    return pd.DataFrame(
        {"sentence": [" ".join(f"w{n}" for n in x) for x in words], "label": labels}
    )


def by_typicality(x: Tensor) -> Tensor:
    similarity = x @ x.T
    return (similarity >= similarity.mean()).sum(1).argsort(descending=True)


def batches(schedule: str, order: Tensor) -> Iterable[Tensor]:
    if schedule.startswith("growing"):
        return (order[:count] for count in range(BATCH, len(order) + 1, GROWTH))
    parts = (torch.randperm(len(order)) if schedule == "shuffled" else order).split(BATCH)
    return (each for each in parts for _ in range(4 if schedule == "repeated" else 1))


@torch.no_grad()
def is_right(model: nn.Module, data: tuple) -> np.ndarray:
    return (model(data[0]).argmax(1) == data[1]).numpy()


def trained(model: nn.Module, pool: tuple, schedule: str, rate: float, validation=None):
    """Each seed draws its own examples. With `validation`, the best epoch is kept."""
    rows = torch.randperm(len(pool[1]))[:EXAMPLES]
    x, y = (each[rows] for each in pool)
    order = torch.arange(len(y)) if "random" in schedule else by_typicality(x)
    optimizer, versions = torch.optim.Adam(model.parameters(), rate, fused=True), []
    for _ in range(EPOCHS):
        for rows in batches(schedule, order):
            descend(optimizer, F.cross_entropy(model(x[rows]), y[rows]))
        versions.append(copy.deepcopy(model))
    return (
        max(versions, key=lambda each: is_right(each, validation).mean()) if validation else model
    )


def main(quick: bool, train: Path | None = None, test: Path | None = None) -> dict:
    torch.manual_seed(0)
    np.random.seed(0)
    tables = read(train), read(test)
    words = TfidfVectorizer(max_features=WORDS, dtype=np.float32).fit(tables[0].sentence)
    (x, y), held_out = (
        (torch.tensor(words.transform(each.sentence).toarray()), torch.tensor([*each.label]))
        for each in tables
    )
    pool, validation = (x[EXAMPLES:], y[EXAMPLES:]), (x[:EXAMPLES], y[:EXAMPLES])
    score, validate = partial(is_right, data=held_out), partial(is_right, data=validation)

    def network(width: int = 32) -> nn.Module:
        return mlp(x.shape[1], width, 2)

    def new(schedule: str, stops, rate: float) -> nn.Module:
        return trained(network(), pool, schedule, rate, stops)

    if quick:
        model = new("growing", validation, 1e-3)
    else:
        print("Paper: the order alone does harm, repeating helps, and a growing batch helps most")
        for stops, rates in (None, [1e-3]), (validation, [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]):
            found = {x: tuned(partial(new, x, stops), rates, validate, 10) for x in SCHEDULES}
            print("With a tuned rate and the best epoch" if stops else "At the paper's one rate")
            for name in SCHEDULES[1:]:
                pair = (means(found[each], score) for each in (name, "shuffled"))
                print(f"  {name} against shuffled:", paired(*pair))
        model = found["growing"][0]

    result = sec.shrink(model, pool[0], methods="prune", params=SHARE)
    models = {"original": model, "secateurs": result.model}
    if not quick:
        models["magnitude"] = by_magnitude(model, x[:2])
        torch.manual_seed(0)
        models["from scratch"] = trained(widest(network, model), pool, "growing", 1e-3, validation)
    return compare(models, score, "Accuracy")


if __name__ == "__main__":
    run(main, __doc__, train="the training sentences", test="the test sentences")
