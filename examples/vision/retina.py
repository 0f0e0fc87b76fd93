"""What the two segmentation examples share: retina photographs, a U-Net and its training."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.comparison import descend

BATCH = 16


def generated(count: int, side: int = 96) -> Tensor:
    """Thin dark curves in noise."""
    landscape = F.interpolate(torch.randn(count, 1, 6, 6), side, mode="bicubic")
    vessels = (landscape.abs() < 0.12).float()
    return torch.cat([torch.randn_like(vessels) / 2 - vessels, vessels, vessels * 0 + 1], 1)


def photographs(data: Path | None, split: str) -> Tensor:
    """The channels are the standardised photograph, its vessels and its field of view."""
    if not data:
        return generated(20)
    with np.load(data) as file:
        names = "images", "vessels", "field"
        planes = torch.tensor(np.stack([file[f"{split}_{name}"] for name in names], 1)).float()
    for image, _, field in planes:
        spread, mean = torch.std_mean(image[field > 0])
        image.sub_(mean).div_(spread)
    return F.pad(planes, (0, -planes.shape[3] % 32, 0, -planes.shape[2] % 32))


def crops(planes: Tensor, count: int, side: int) -> Tensor:
    """Flipped at random, and with their centres in the field of view."""
    windows = planes.unfold(2, side, 1).unfold(3, side, 1)
    image, row, column = (torch.randint(windows.shape[axis], (4 * count,)) for axis in (0, 2, 3))
    inside = planes[image, 2, row + side // 2, column + side // 2].nonzero()[:count, 0]
    chosen = windows[image[inside], :, row[inside], column[inside]]
    for axis in (2, 3):
        chosen = chosen.where(torch.rand(len(chosen), 1, 1, 1) < 0.5, chosen.flip(axis))
    return chosen


def unit(inputs: int, outputs: int, kernel: int = 3, **padding) -> nn.Module:
    padding = {"padding": kernel // 2} | padding
    convolution = nn.Conv2d(inputs, outputs, kernel, bias=False, **padding)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def plain_stage(inputs: int, outputs: int, pads=(1, 1), mode: str = "zeros") -> nn.Module:
    first = unit(inputs, outputs, padding=pads[0], padding_mode=mode)
    return nn.Sequential(first, unit(outputs, outputs, padding=pads[1], padding_mode=mode))


class UNet(nn.Module):
    def __init__(self, widths: list[int], stage: Callable = plain_stage) -> None:
        super().__init__()
        self.down = nn.ModuleList(stage(*pair) for pair in pairwise([1, *widths]))
        self.up = nn.ModuleList(stage(deep + own, own) for deep, own in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 1, 1)

    def encode(self, x: Tensor) -> list[Tensor]:
        levels = [self.down[0](x)]
        for stage in self.down[1:]:
            levels.append(stage(F.max_pool2d(levels[-1], 2)))
        return levels

    def decode(self, levels: list[Tensor]) -> Tensor:
        x = levels[-1]
        for stage, skip in zip(self.up, levels[-2::-1], strict=True):
            x = stage(torch.cat([F.interpolate(x, scale_factor=2), skip], 1))
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.decode(self.encode(x)))


def trained(
    model: nn.Module, loss: Callable, planes: Tensor, steps: int, side: int, rate: float = 3e-3
) -> nn.Module:
    model.to(memory_format=torch.channels_last)  # which is faster for narrow layers
    optimizer = torch.optim.Adam(model.parameters(), rate, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        images, vessels, _ = crops(planes, BATCH, side).split(1, 1)
        descend(optimizer, loss(model, images.contiguous(), vessels))
        schedule.step()
    return model.eval()


def overlap(logits: Tensor, planes: Tensor, where: Tensor | bool = True) -> Tensor:
    """Each photograph's intersection over union, within its field of view."""
    scored = (planes[:, 2] > 0) & where
    found, vessels = (logits[:, 0] > 0) & scored, (planes[:, 1] > 0) & scored
    return (found & vessels).sum((1, 2)) / (found | vessels).sum((1, 2))
