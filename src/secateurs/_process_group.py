"""Communication between the processes that `torchrun` has started."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from secateurs._data import trees


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among those that share one call. The default is a single process."""

    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def broadcast(self, message: Any = None) -> Any:
        """Return the first process's message, in every process."""
        if self.size == 1:
            return message
        return _accelerate().broadcast_object_list([trees.mapped(Tensor.cpu, message)])[0]

    def all_gather(self, part: Any) -> list[Any]:
        """Return every process's part, in the order of their ranks."""
        return [part] if self.size == 1 else _accelerate().gather_object([part])

    def average(self, tensors: list[Tensor]) -> None:
        """Average the tensors over the processes in place, with identical results in each."""
        if self.size > 1 and tensors:
            device = max((each.device for each in tensors), key=lambda each: each.type != "cpu")
            flat = torch.cat([each.flatten().to(device) for each in tensors])
            parts = _accelerate().reduce(flat, "mean").split([each.numel() for each in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))


def _accelerate() -> Any:
    from accelerate import utils

    return utils
