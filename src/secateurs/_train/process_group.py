"""The processes that `torchrun` has started, which all run the same call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from secateurs._data import trees


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def broadcast(self, message: Any = None) -> Any:
        """The first process's message."""
        if self.size == 1:
            return message
        return _accelerate().broadcast_object_list([trees.mapped(Tensor.cpu, message)])[0]

    def gathered(self, part: Any) -> list[Any]:
        return [part] if self.size == 1 else _accelerate().gather_object([part])

    def average(self, tensors: list[Tensor]) -> None:
        """In place, and to the same bits everywhere."""
        if self.size > 1 and tensors:
            device = max((each.device for each in tensors), key=lambda each: each.type != "cpu")
            flat = torch.cat([each.flatten().to(device) for each in tensors])
            parts = _accelerate().reduce(flat, "mean").split([each.numel() for each in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))


def _accelerate() -> Any:
    from accelerate import utils

    return utils
