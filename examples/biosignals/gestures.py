"""Q-learning names a hand gesture from muscle signals, and finds it (Vásconez and others, 2021).

Each user has a network that labels windows of a recording. The paper has no baseline, so ours is
the same network trained by cross-entropy. Its energy gate and bracelet alignment are left out.

The data is EMG-EPN-612, by Benalcázar, Barona, Valdivieso, Aguas and Zea
(github.com/laboratorioAI/HGR_AMR_ROB_QLEARNING), as an .npz file: `emg` is
(recordings, samples, 8), and each recording has an entry in `lengths`, `labels`, `spans`
(0, 0 at rest), `users` and `is_test`.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import hilbert
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import SHARE, by_magnitude, compare, paired, run, widest

WINDOW, STRIDE, REST, CLASSES = 300, 40, 0, 6
BATCH, MEMORY, EPSILON = 25, 5000, 0.2


class Recording(NamedTuple):
    windows: Tensor  # their features
    labels: Tensor  # of the windows
    gesture: int
    span: np.ndarray


def generated(count: int = 120) -> dict:
    random, number = np.random.default_rng(0), np.arange(count)
    labels, starts = number % CLASSES, random.integers(200, 500, count)
    spans = np.stack([starts, starts + 280], 1) * (labels != REST)[:, None]
    is_active = (spans[:, :1] <= np.arange(1000)) & (np.arange(1000) < spans[:, 1:])
    strength = 1.5 + is_active[..., None] * 30 * random.random((CLASSES, 1, 8))[labels] ** 2
    table = {"emg": random.normal(0, strength), "labels": labels, "spans": spans}
    return table | {
        "lengths": number * 0 + 1000,
        "users": number * 0,
        "is_test": number >= count / 2,
    }


def features(emg: np.ndarray) -> Tensor:
    x = sliding_window_view(emg.astype(float), WINDOW, 0)[::STRIDE]
    envelope, energy = np.abs(hilbert(x)).mean(2), np.abs(np.diff(x * np.abs(x))).sum(2)
    columns = x.std(2), envelope, np.abs(x).mean(2), energy, np.sqrt(np.square(x).mean(2))
    return torch.tensor(np.hstack(columns)).log1p().float()


def recordings(table, user: int) -> tuple[list[Recording], list[Recording]]:
    """One user's training and test recordings, standardised by the first."""
    table, parts = dict(table), ([], [])
    rest = table["labels"][table["spans"][:, 1] == 0][0]
    for n in np.flatnonzero(table["users"] == user):
        windows, span = features(table["emg"][n, : table["lengths"][n]]), table["spans"][n]
        centres = torch.arange(len(windows)) * STRIDE + WINDOW // 2
        gesture = int(table["labels"][n] - rest) % CLASSES
        labels = gesture * ((span[0] <= centres) & (centres < span[1]))
        parts[int(table["is_test"][n])].append(Recording(windows, labels, gesture, span))
    spread, mean = torch.std_mean(stacked(parts[0]), 0)
    for each in (*parts[0], *parts[1]):
        each.windows.sub_(mean).div_(spread)
    return parts


def stacked(part: list[Recording]) -> Tensor:
    return torch.cat([each.windows for each in part])


def judged(actions: Tensor, truth: Recording) -> tuple[bool, float]:
    """Whether the class is right, and if so the overlap of one unbroken block with the span."""
    active = (actions != REST).nonzero()[:, 0].tolist()
    if not active:
        return truth.gesture == REST, 0
    is_right = actions[active].mode().values.item() == truth.gesture
    start, end = (n * STRIDE + (WINDOW - STRIDE) // 2 for n in (active[0], active[-1] + 1))
    shared = max(min(end, truth.span[1]) - max(start, truth.span[0]), 0)
    is_unbroken = active[-1] - active[0] + 1 == len(active)
    return is_right, is_right * is_unbroken * 2 * shared / (end - start + np.ptp(truth.span))


def network(width: int = 50) -> nn.Module:
    hidden = nn.Linear(40, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


def trained(model: nn.Module, training: list, passes: int, discount: float | None) -> nn.Module:
    """By Q-learning, or without a discount by cross-entropy on the same batches."""
    gestures = [each for each in training if each.gesture != REST]
    episodes = [gestures[n] for _ in range(passes) for n in torch.randperm(len(gestures))]
    states, labels = stacked(episodes), torch.cat([each.labels for each in episodes])
    actions, (rewards, goes_on) = torch.zeros_like(labels), torch.ones(2, len(labels))
    optimizer, end = torch.optim.SGD(model.parameters(), 0.03, momentum=0.3, fused=True), 0
    for number, episode in enumerate(episodes):
        optimizer.param_groups[0]["lr"] = 0.03 * np.exp(-5 * number / len(episodes))
        start, end = end, end + len(episode.labels)
        greedy = model(episode.windows).argmax(1)
        chosen = greedy.where(
            torch.rand(len(greedy)) > EPSILON, torch.randint_like(greedy, CLASSES)
        )
        actions[start:end], rewards[start:end] = chosen, 2.0 * (chosen == episode.labels) - 1
        rewards[end - 1] += 10 if judged(chosen, episode)[1] > 0.7 else -10
        goes_on[end - 1] = 0
        for rows in torch.randint(max(end - MEMORY, 0), end, (end - start, BATCH)):
            values = model(states[rows])
            if discount is None:
                loss = F.cross_entropy(values, labels[rows])
            else:
                with torch.no_grad():
                    later = model(states[(rows + 1) % end]).amax(1) * goes_on[rows]
                taken = values.gather(1, actions[rows, None])[:, 0]
                loss = F.huber_loss(taken, rewards[rows] + discount * later)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def outcomes(models: list[nn.Module], tests: list[list[Recording]]) -> dict[str, np.ndarray]:
    pairs = [(model, x) for model, test in zip(models, tests, strict=True) for x in test]
    right, overlap = np.array([judged(model(x.windows).argmax(1), x) for model, x in pairs]).T
    overlap = overlap[[x.gesture != REST for _, x in pairs]]
    return {"classified": right, "25% overlap": overlap > 0.25, "70% overlap": overlap > 0.7}


def main(quick: bool, data: Path | None = None) -> dict:
    torch.manual_seed(0)
    table = np.load(data) if data else generated()
    users, tests = zip(*(recordings(table, x) for x in np.unique(table["users"])), strict=True)
    passes, seeds = 10, 1 if quick else 3
    discounts = {"without a future": 0} | ({} if quick else {"as published": 1, "labels": None})
    runs = {
        name: [[trained(network(), each, passes, x) for each in users] for _ in range(seeds)]
        for name, x in discounts.items()
    }
    print("Paper: 90.47% classified, and 87.51% recognised at 70% overlap")
    found = {name: [outcomes(each, tests) for each in own] for name, own in runs.items()}
    for name in [*found][:-1]:
        for figure in found[name][0]:
            means = (np.mean([x[figure] for x in found[key]], 0) for key in (name, "labels"))
            print(f"Q-learning {name} against cross-entropy, {figure}:", paired(*means))

    originals = [*zip(runs["without a future"][0], users, strict=True)]
    target = sec.Target(runtime="torch")
    models = {
        "original": [model for model, _ in originals],
        "secateurs": [
            sec.shrink(model, stacked(own), methods="prune", params=SHARE, target=target).model
            for model, own in originals
        ],
    }
    if not quick:
        models["magnitude"] = [by_magnitude(model, own[0].windows) for model, own in originals]
        models["from scratch"] = [
            trained(widest(network, x), own, passes, 0) for x, own in originals
        ]
    models = {name: nn.ModuleList(each) for name, each in models.items()}
    compare(models, lambda each: outcomes(each, tests)["25% overlap"], "Recognised at 25% overlap")
    return compare(models, lambda each: outcomes(each, tests)["classified"], "Classified")


if __name__ == "__main__":
    run(main, __doc__, data="the recordings")
