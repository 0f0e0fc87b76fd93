"""LocalNorm makes a classifier robust to noise (Yin, Scholte and Bohté, 2021), and is shrunk.

Each group of 16 images is normalised by its own statistics, also in testing. An answer thus
depends on the other images, so `shrink` gets a whole group as one example.

The images are Alex Krizhevsky's CIFAR-10 (www.cs.toronto.edu/~kriz/cifar.html), as two .npz files
with `labels`, and with `images` as bytes with channels last. The weights are those of Yerlan
Idelbayev's ResNet-20 (github.com/akamaster/pytorch_resnet_cifar10), as a .safetensors file.
"""

import copy
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import by_magnitude, compare, descend, paired, run, widest

GROUP, GROUPS, SHARE, NOISES = 16, 8, 0.5, (0, 0.1, 0.2)
MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.margin = (width - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, width, 3, 1 + (width > inputs), 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.margin:
            x = F.pad(x[..., ::2, ::2], (0, 0, 0, 0, self.margin, self.margin))
        return (x + change).relu()


class ResNet(nn.Module):
    """Reads (groups, images, 3, height, width)."""

    def __init__(self, width: int = 16, blocks: int = 3) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(*(Block(own if n else before, own) for n in range(blocks)))
            for before, own in pairwise([width, width, 2 * width, 4 * width])
        )
        self.linear = nn.Linear(4 * width, 10)

    def forward(self, groups: Tensor) -> Tensor:
        x = self.bn1(self.conv1(groups.flatten(0, 1))).relu()
        x = self.layer3(self.layer2(self.layer1(x))).mean((2, 3))
        return self.linear(x).unflatten(0, (-1, GROUP))


class LocalNorm(nn.Module):
    """Starts from the first scale and shift of another norm, which it copies for each group."""

    def __init__(self, other: nn.Module, groups: int) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.atleast_2d(each.detach())[0].repeat(groups, 1))
            for each in (other.weight, other.bias)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = F.instance_norm(x.unflatten(0, (-1, GROUP)).transpose(1, 2)).transpose(1, 2)
        scale, shift = (each[:, None, :, None, None] for each in (self.weight, self.bias))
        return (x * scale + shift).flatten(0, 1)


def converted(model: ResNet, groups: int) -> ResNet:
    model = copy.deepcopy(model)
    for name, module in [*model.named_modules()]:
        if isinstance(module, nn.BatchNorm2d | LocalNorm):
            model.set_submodule(name, LocalNorm(module, groups))
    return model


def generated(count: int = 2048) -> tuple[Tensor, Tensor]:
    patterns = torch.rand(10, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(10, (count,))
    return (patterns[labels].tile(6, 6) + torch.rand(count, 3, 12, 12)) / 2, labels


def shuffled(file: Path | None) -> tuple[Tensor, Tensor]:
    if not file:
        return generated()
    with np.load(file) as arrays:
        images, labels = torch.tensor(arrays["images"]), torch.tensor(arrays["labels"])
    order = torch.randperm(len(labels))
    return images[order].permute(0, 3, 1, 2).contiguous() / 255, labels[order]


def grouped(images: Tensor, noise: float = 0) -> Tensor:
    noisy = (images * (1 + noise * torch.randn_like(images))).clamp(0, 1)
    return ((noisy - MEAN) / SPREAD).unflatten(0, (-1, GROUP))


def trained(model: ResNet, data: tuple, steps: int, rate: float = 0.01) -> ResNet:
    options = {"momentum": 0.9, "nesterov": True, "weight_decay": 1e-4}
    optimizer = torch.optim.SGD(model.train().parameters(), rate, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    side = data[0].shape[-1]
    for rows in torch.randint(len(data[1]), (steps, GROUPS * GROUP)):
        shifts = F.pad(data[0][rows], [side // 8] * 4).unfold(2, side, 1).unfold(3, side, 1)
        down, across = torch.randint(shifts.shape[2], (2, len(rows)))
        x = shifts[torch.arange(len(rows)), :, down, across]
        x = x.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(3))
        descend(optimizer, F.cross_entropy(model(grouped(x)).flatten(0, 1), data[1][rows]))
        schedule.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: ResNet, groups: Tensor, labels: Tensor) -> np.ndarray:
    """Of each group, since the answers within one are not independent."""
    answers = torch.cat([model(each).argmax(2) for each in groups.split(1)])
    return (answers == labels.view_as(answers)).float().mean(1).numpy()


def main(quick: bool, train: Path | None = None, test=None, weights=None) -> dict:
    torch.manual_seed(0)
    training, (images, labels) = shuffled(train), (each[:2048] for each in shuffled(test))
    tests, steps = {noise: grouped(images, noise) for noise in NOISES}, 40 if quick else 300
    start = ResNet(blocks=3 if weights else 1)
    if weights:
        start.load_state_dict(load_file(weights))
    else:
        start = trained(start, training, steps, 0.1)
    model = converted(trained(converted(start, GROUPS), training, steps), 1)
    if not quick:
        usual = trained(start, training, steps)
        print("Paper: 83% against batch norm's 29% in noise, and 91.15% against 89.34% without")
        for noise, groups in tests.items():
            ours = accuracy(model, groups, labels)
            for name, other in {"batch norm": usual, "dynamic": converted(usual, 1)}.items():
                print(
                    f"Noise {noise}, against {name}:", paired(ours, accuracy(other, groups, labels))
                )

    models = {"original": model}
    for name, noise in [("secateurs", 0), ("calibrated in noise", 0.2)][: 1 if quick else 2]:
        data = grouped(training[0][: 80 * GROUP], noise)
        models[name] = sec.shrink(model, data, methods="prune", params=SHARE).model
    if not quick:
        models["magnitude"] = by_magnitude(model, data[:2], share=SHARE)
        small = converted(widest(lambda half: ResNet(2 * half), model, SHARE), GROUPS)
        models["from scratch"] = converted(trained(small, training, 2 * steps, 0.1), 1)
    compare(models, lambda each: accuracy(each, tests[0.2], labels), "Accuracy in noise of 0.2")
    return compare(models, lambda each: accuracy(each, tests[0], labels), "Accuracy")


if __name__ == "__main__":
    run(main, __doc__, train="the training images", test="the test images", weights="ResNet-20's")
