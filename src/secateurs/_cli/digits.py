"""The demo: train and shrink a small CNN on data that needs no download."""

from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from secateurs._api.exploring import Destination, run_explore
from secateurs._api.frontier import Frontier
from secateurs._api.job import Options
from secateurs._data.isolation import seeded
from secateurs._errors import BudgetError
from secateurs._progress import Progress
from secateurs._search.budget import WholeFrontier
from secateurs._store.folder import require_writable
from secateurs._store.result import Result, save_with

_EPOCHS = 5
_BATCH_SIZE = 64
_CALIBRATION_EXAMPLES, _TEST_EXAMPLES = 512, 450
_METHODS, _RESULTS = ("prune", "int8"), 3


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(width, width), _convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.second(F.relu(self.first(x))))


class DigitNet(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.stem = _convolution(1, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(3)))
        self.head = nn.Linear(width, 10)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.blocks(F.relu(self.stem(image))).mean((2, 3)))


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
    )


def run_demo(output: Path) -> tuple[Frontier, Result]:
    require_writable(output)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    with seeded(0):
        test, train = torch.randperm(len(images)).tensor_split([_TEST_EXAMPLES])
        model = _trained(DigitNet(), images[train], labels[train])

    held_out = images[test], labels[test]
    options = Options(
        WholeFrontier(),
        Progress(True),
        _METHODS,
        eval_data=held_out,
        max_examples=_CALIBRATION_EXAMPLES,
    )
    frontier, _ = run_explore(model, images[train], options, Destination(most_results=_RESULTS))
    try:
        result = frontier.pick(speedup=2)
    except BudgetError as error:
        result = error.best
    save_with(result, output, frontier.save)
    return frontier, result


def _trained(model: nn.Module, images: Tensor, labels: Tensor) -> nn.Module:
    batches = [
        rows for _ in range(_EPOCHS) for rows in torch.randperm(len(images)).split(_BATCH_SIZE)
    ]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    for rows in Progress(shown=True).over(batches, "Training a small residual CNN on the digits"):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()
