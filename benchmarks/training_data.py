"""The data that each model trains on, with its augmentation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.tasks import case, sst2_batches


def shifted_and_flipped(x: Tensor) -> Tensor:
    padded, corners = F.pad(x, (4,) * 4, "reflect"), torch.randint(9, (len(x), 2)).tolist()
    crops = [each[:, y : y + 32, z : z + 32] for each, (y, z) in zip(padded, corners, strict=True)]
    return torch.stack([each.flip(2) if torch.rand(()) < 0.5 else each for each in crops])


def training_data(model: str) -> dict:
    """Return the model's data and augmentation, as keywords of `shrink` and `distill`."""
    if model == "DistilBERT":
        return {"data": sst2_batches("train")}
    if model == "ResNet-18":
        return {"data": case("imagenet").images("calibration")[0]}  # without labels
    return {"data": case("cifar_resnet").images("train"), "augment": shifted_and_flipped}
