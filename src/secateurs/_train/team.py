"""The processes that `torchrun` has started, which all run the same call."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._errors import SecateursError

# The others wait for as long as the first one repairs and times.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def told(self, message: Any = None) -> Any:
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


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def join_team(model: nn.Module) -> Team:
    if process_count() == 1 or not isinstance(model, nn.Module):
        return Team()
    _accelerate()
    from accelerate import PartialState

    on_cpu = all(parameter.is_cpu for parameter in model.parameters())
    threads = torch.get_num_threads()
    state = PartialState(cpu=on_cpu, timeout=_PATIENCE)
    torch.set_num_threads(threads)
    return Team(state.process_index, state.num_processes)


def _accelerate() -> Any:
    try:
        from accelerate import utils
    except ImportError as error:
        raise SecateursError(
            "Several processes need accelerate. Install it with: pip install 'secateurs[scale]'"
        ) from error
    return utils
