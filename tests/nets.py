"""Small models and data that several test files use."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import secateurs as sec

ON_TORCH = sec.Target(runtime="torch")


def shrink(model, data, **options):
    """Prune, without the ONNX export, which takes longer than all the rest."""
    return sec.shrink(
        model, data, **{"target": ON_TORCH, "progress": False, "methods": "prune"} | options
    )


def conv(inputs, outputs, kernel=3, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def mlp(*widths):
    layers = [nn.Linear(widths[0], widths[1])]
    for inputs, outputs in pairwise(widths[1:]):
        layers += [nn.ReLU(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


class Net(nn.Module):
    """A model from a function of itself and its inputs, and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = conv(width, width), conv(width, width)

    def forward(self, x):
        out = self.second(F.relu(self.first(x), inplace=True))
        out += x
        return F.relu(out)


class ResidualNet(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.stem = conv(3, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, 6)

    def forward(self, image):
        return self.head(self.blocks(F.relu(self.stem(image))).mean((2, 3)))


def blobs(count):
    """Noisy copies of six patterns."""
    generator = torch.Generator().manual_seed(1)
    patterns = torch.randn(6, 3, 6, 6, generator=generator)
    labels = torch.randint(6, (count,), generator=generator)
    return patterns[labels] + 1.2 * torch.randn(count, 3, 6, 6, generator=generator), labels


def fit(model, inputs, labels, steps=120):
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        rows = torch.randint(len(inputs), (64,))
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def enlivened(model):
    """In eval mode, with no two channels alike, so that a misplaced one shows."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max():
                is_shift = "bias" in name or "mean" in name
                tensor.normal_(0, 0.2) if is_shift else tensor.uniform_(0.5, 1.5)
    return model.eval()


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def same_weights(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
