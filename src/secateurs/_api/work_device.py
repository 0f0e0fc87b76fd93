"""Moving a job's models to the device that does the work, and coping with its memory."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from secateurs._data.calls import Call
from secateurs._data.devices import (
    default_work_device,
    device_of,
    free_bytes,
    is_out_of_memory,
    moved,
    on_device,
)
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError, option, summarise
from secateurs._progress import Progress
from secateurs._train.rendezvous import process_count

Outcome = TypeVar("Outcome")

_COPIES = 6  # of the weights: the models, their cuts, gradients and the optimizer's state


def chosen_device(
    asked: torch.device | None, model: nn.Module, functions: Sequence[Any] = ()
) -> torch.device | None:
    """Return None to stay where the model is.

    The user's `functions` were written for that device, and each of torchrun's processes has one.
    """
    stays = any(functions) or process_count() > 1
    return asked or (None if stays else default_work_device(model))


def move_for_work(
    models: Sequence[nn.Module],
    call: Call,
    asked: torch.device | None,
    functions: Sequence[Any],
    progress: Progress,
) -> torch.device:
    """Move our copies in place, and return where they are. By default, only if they run there."""
    homes, device = [*map(device_of, models)], chosen_device(asked, models[0], functions)
    if device is None or {*homes} == {device}:
        return homes[0]
    weights = sum(each.nbytes for model in models for each in model.parameters())
    try:
        if asked is None and _COPIES * weights > free_bytes(device):
            raise MemoryError("it has too little free memory")
        for model in models:
            with seeded(0):
                on_device(call, device).outputs(throwaway(moved(model, device)))
    except Exception as error:  # The model's code may make tensors on the CPU, or call NumPy.
        problem = f"The model does not run on {device} ({summarise(error)})."
        if asked is not None:
            raise SecateursError(f"{problem} Use {option('work_device', 'cpu')}.") from error
        progress.tell(f"{problem} The work stays on {homes[0]}.")
        for model, home in zip(models, homes, strict=True):
            moved(model, home)
        return homes[0]
    progress.tell(f"Working on {device}.")
    return device


def in_smaller_batches(work: Callable[[], Outcome], halve: Callable[[], bool]) -> Outcome:
    """Start again whenever a GPU's memory runs out, for as long as `halve` can make room."""
    while True:
        try:
            return work()
        except (torch.OutOfMemoryError, SecateursError) as error:
            is_full = is_out_of_memory(error) and process_count() == 1
            if not (is_full and halve()):
                raise
