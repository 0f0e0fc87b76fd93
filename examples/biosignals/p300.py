"""An LSTM finds the brain's answer to an awaited flash (Oliva and others, 2021), and is shrunk.

It labels every sample of an EEG. The baseline is Bayesian linear discriminant analysis (BLDA).
Each run of each recording is held out in turn. The label's offset and width are fixed beforehand,
where the paper searches them on its test folds. The first recording chooses the learning rate, and
is left out of the comparison. BLDA sets its own regulariser.

The data is not the paper's, but five speller recordings from g.tec's BR41N.IO hackathon of 2022
(github.com/zhida-li/bci_P300_speller_hackathon), filtered at 1 to 12 Hz and sampled at 32 Hz. For
i from 1, an .npz file holds `eeg_i` as (samples, 8), and for each flash `onsets_i`, `labels_i`
and `runs_i`.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import roc_auc_score, roc_curve
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import by_magnitude, compare, descend, paired, run, widest

WINDOW, STRETCH, ANSWER = 32, 100, slice(16, 20)
RATES = 7e-4, 2e-3, 6e-3


class Fold(NamedTuple):
    stretches: Tensor  # of the training runs, with each sample's label as a ninth channel
    windows: Tensor  # the second after each flash
    labels: np.ndarray
    is_test: np.ndarray


class Detector(nn.Module):
    def __init__(self, width: int = 200) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, width, batch_first=True), nn.Linear(width, 1)
        self.drop = nn.Dropout(0.1)

    def forward(self, eeg: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        x, state = self.lstm(self.drop(eeg), state or None)
        return self.head(self.drop(x))[..., 0], *state


def logits_only(model: Detector, eeg: Tensor) -> Tensor:
    return model(eeg)[0]


def generated(flashes: int = 1200) -> dict:
    random, onsets = np.random.default_rng(0), 6 * np.arange(flashes)
    eeg, labels = random.normal(size=(onsets[-1] + 50, 8)), random.random(flashes) < 1 / 8
    eeg[onsets[labels, None] + np.arange(12, 16)] += 0.7
    runs = 5 * np.arange(flashes) // flashes
    return {"eeg_1": eeg, "onsets_1": onsets, "labels_1": labels.astype(int), "runs_1": runs}


def fold(table, recording: int, held_out: int) -> Fold:
    eeg, onsets, labels, runs = (
        table[f"{x}_{recording}"] for x in ("eeg", "onsets", "labels", "runs")
    )
    is_test, is_free = runs == held_out, np.ones(len(eeg), bool)
    is_free[onsets[is_test].min() : onsets[is_test].max() + WINDOW] = False
    eeg = ((eeg - eeg[is_free].mean(0)) / eeg[is_free].std(0)).clip(-5, 5)
    marks = np.zeros((len(eeg), 1))
    marks[onsets[labels == 1, None] + np.arange(WINDOW)[ANSWER]] = 1
    signal = torch.tensor(np.hstack([eeg, marks]), dtype=torch.float32)
    is_usable = torch.tensor(is_free).unfold(0, STRETCH, 1).all(1)
    windows = signal[onsets[:, None] + np.arange(WINDOW), :8]
    return Fold(signal.unfold(0, STRETCH, 1).mT[is_usable], windows, labels, is_test)


def trained(model: Detector, data: Fold, steps: int, rate: float = 2e-3) -> Detector:
    optimizer = torch.optim.NAdam(model.parameters(), rate)
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(10))
    for rows in torch.randint(len(data.stretches), (steps, 32)):
        batch = data.stretches[rows]
        descend(optimizer, loss(logits_only(model, batch[..., :8]), batch[..., 8]), clip=1)
    return model.eval()


@torch.no_grad()
def by_lstm(model: Detector, data: Fold) -> np.ndarray:
    return logits_only(model, data.windows)[:, ANSWER].amax(1).numpy()


def by_blda(data: Fold) -> np.ndarray:
    x = data.windows.flatten(1).numpy()
    return BayesianRidge().fit(x[~data.is_test], 2 * data.labels[~data.is_test] - 1).predict(x)


def balanced_hits(scores: np.ndarray, data: Fold) -> np.ndarray:
    """Their mean is the balanced accuracy, at the threshold that is best on the training runs."""
    false, true, thresholds = roc_curve(data.labels[~data.is_test], scores[~data.is_test])
    labels = data.labels[data.is_test]
    hits = (scores[data.is_test] >= thresholds[np.argmax(true - false)]) == labels
    return hits * len(labels) / (2 * np.bincount(labels)[labels])


def figures(scores: np.ndarray, data: Fold) -> tuple[float, float]:
    area = roc_auc_score(data.labels[data.is_test], scores[data.is_test])
    return balanced_hits(scores, data).mean(), area


def mean_area(folds: list[Fold], steps: int, rate: float) -> float:
    scores = (by_lstm(trained(Detector(), each, steps, rate), each) for each in folds)
    return np.mean([figures(*pair)[1] for pair in zip(scores, folds, strict=True)])


def smaller(model: Detector, data: Fold, share: float, steps: int, quick: bool) -> dict:
    windows, target = data.windows[~data.is_test], sec.Target(runtime="torch")
    result = sec.shrink(
        model, windows, methods="prune", params=share, forward=logits_only, target=target
    )
    state = torch.zeros(2, 1, 1, result.model.lstm.hidden_size)
    with tempfile.TemporaryDirectory() as folder:
        # The file to deploy reads one sample, and passes its narrower state on.
        result.save(folder, inputs=(torch.zeros(1, 1, 8), *state))
    models = {"secateurs": result.model}
    if not quick:
        models["magnitude"] = by_magnitude(model, windows[:2], logits_only, share)
        models["from scratch"] = trained(widest(Detector, model, share), data, steps)
    return models


def main(quick: bool, data: Path | None = None) -> dict:
    torch.manual_seed(0)
    table, (steps, runs) = np.load(data) if data else generated(), (100, 1) if quick else (200, 5)
    recordings = range(1, 1 + sum(name.startswith("eeg_") for name in table))
    folds = [fold(table, recording, n) for recording in recordings for n in range(runs)]
    rate = 2e-3 if quick else max(RATES, key=partial(mean_area, folds[:runs], steps))
    pairs = [(trained(Detector(), each, steps, rate), each) for each in folds]
    if not quick:
        compared = pairs[runs:] or pairs
        ours = np.array([figures(by_lstm(*pair), pair[1]) for pair in compared])
        theirs = np.array([figures(by_blda(each), each) for _, each in compared])
        print(f"The learning rate is {rate}")
        print("Paper: a balanced accuracy of 0.731, against BLDA's 0.716")
        print("Here:", paired(ours[:, 0], theirs[:, 0]))
        print("Area under the ROC curve:", paired(ours[:, 1], theirs[:, 1]))

    originals, folds = zip(*pairs[::runs], strict=True)

    def hits(models: nn.ModuleList) -> np.ndarray:
        own = zip(models, folds, strict=True)
        return np.hstack([balanced_hits(by_lstm(model, each), each) for model, each in own])

    for share in (0.25,) if quick else (0.05, 0.25):
        found = [*map(partial(smaller, share=share, steps=steps, quick=quick), originals, folds)]
        models = {"original": originals} | {name: [x[name] for x in found] for name in found[0]}
        models = {name: nn.ModuleList(each) for name, each in models.items()}
        scores = compare(models, hits, f"Balanced accuracy with {share:.0%} of the parameters")
    return scores


if __name__ == "__main__":
    run(main, __doc__, data="the recordings")
