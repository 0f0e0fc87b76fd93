"""The labelled data that each model trains on, with its augmentation."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from benchmarks.tasks import case, sst2_batches


def shifted_and_flipped(x: Tensor) -> Tensor:
    padded, corners = F.pad(x, (4,) * 4, "reflect"), torch.randint(9, (len(x), 2)).tolist()
    crops = [each[:, y : y + 32, z : z + 32] for each, (y, z) in zip(padded, corners, strict=True)]
    return torch.stack([each.flip(2) if torch.rand(()) < 0.5 else each for each in crops])


def cropped_and_flipped(x: Tensor) -> Tensor:
    vary = v2.Compose([v2.RandomResizedCrop(224, scale=(0.25, 1)), v2.RandomHorizontalFlip()])
    return torch.stack([vary(each) for each in x])


def training_data(model: str) -> dict:
    """Return the model's data and augmentation, as keywords of `shrink` and `distill`."""
    if model == "DistilBERT":
        return {"data": sst2_batches("train")}
    if model == "ResNet-18":
        return {"data": case("imagenet").images("calibration"), "augment": cropped_and_flipped}
    return {"data": case("cifar_resnet").images("train"), "augment": shifted_and_flipped}
