"""A penalty on a network's channel capacity helps it to generalise (Ye and Lin, 2021).

Both penalties run the network on noise. MIC is the mean and the variance of its gain, and EIC the
variance of its outputs. The network is far smaller than the paper's, and only its outputs are
penalised. Weight decay is the baseline, and label smoothing the control. It is then shrunk.

The images are Alex Krizhevsky's CIFAR-10, in the files that `local_norm` describes.
"""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import (
    SHARE,
    compare,
    descend,
    magnitude_rows,
    means,
    paired,
    run,
    tuned,
    widest,
)
from examples.vision.local_norm import MEAN, SPREAD, shuffled

BATCH, NOISES = 64, 16
STRENGTHS = {
    "weight decay": (0, 0.1, 1),
    "MIC": (0.1, 0.5, 2.5),
    "EIC": (0.002, 0.01, 0.05),
    "label smoothing": (0.1, 0.3, 0.5),
}


def network(width: int = 32) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, width, 4, 2, 1), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU()),
        *(nn.Conv2d(2 * width, 2 * width, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(8 * width, 4 * width), nn.ReLU(), nn.Linear(4 * width, 10)),
    ).to(memory_format=torch.channels_last)


def penalty(method: str, model: nn.Module, images: Tensor) -> Tensor | float:
    noise = torch.randn_like(images[:NOISES])
    if method == "MIC":
        gains = model(noise).norm(dim=1) / noise.flatten(1).norm(dim=1)
        return gains.mean() + gains.var()
    if method == "EIC":
        spreads = torch.empty_like(noise[0]).uniform_(0.5, 1).sqrt()
        return model(spreads * noise).var(0).sum()
    return 0


def trained(model: nn.Module, data: tuple, steps: int, method: str, strength: float) -> nn.Module:
    decay, smoothing = (strength * (method == x) for x in ("weight decay", "label smoothing"))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps)
    for rows in torch.randint(len(data[1]), (steps, BATCH)):
        images, labels = (each[rows] for each in data)
        loss = F.cross_entropy(model(images), labels, label_smoothing=smoothing)
        descend(optimizer, loss + strength * penalty(method, model, images))
        schedule.step()
    return model.eval()


@torch.no_grad()
def is_right(model: nn.Module, data: tuple):
    return (torch.cat([*map(model, data[0].split(256))]).argmax(1) == data[1]).numpy()


def main(quick: bool, train: Path | None = None, test: Path | None = None) -> dict:
    torch.manual_seed(0)
    (x, y), held_out = (((x - MEAN) / SPREAD, y) for x, y in map(shuffled, (train, test)))
    training, validation = (
        (x[len(x) // 5 :], y[len(y) // 5 :]),
        (x[: len(x) // 5], y[: len(y) // 5]),
    )
    steps, score = 150 if quick else 3000, partial(is_right, data=held_out)

    def new(method: str, strength: float) -> nn.Module:
        return trained(network(), training, steps, method, strength)

    if quick:
        model = new("EIC", 0.01)
    else:
        validate = partial(is_right, data=validation)
        found = {name: tuned(partial(new, name), x, validate) for name, x in STRENGTHS.items()}
        print("Paper: 86.11% with MIC and 86.56% with EIC, against 85.76% with neither")
        for name in "MIC", "EIC", "label smoothing":
            pair = (means(found[each], score) for each in (name, "weight decay"))
            print(f"{name} against the baseline:", paired(*pair))
        model = found["EIC"][0]

    distill_steps = 100 if quick else 1000
    result = sec.shrink(model, training[0], methods="prune", params=SHARE, steps=distill_steps)
    models = {"original": model, "secateurs": result.model}
    if not quick:
        models |= magnitude_rows(model, x[:2], training[0], distill_steps)
        models["from scratch"] = trained(widest(network, model), training, steps, "EIC", 0.01)
    return compare(models, score, "Accuracy")


if __name__ == "__main__":
    run(main, __doc__, train="the training images", test="the test images")
