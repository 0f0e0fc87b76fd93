"""The device and the threads that work runs on. Apple's `mps` has no float64, so that is left."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)

_WITHOUT_FLOAT64 = ("mps",)


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter, or the CPU if it has none."""
    return next((each.device for each in model.parameters()), torch.device("cpu"))


def to_working_device(copy: Model) -> Model:
    """Move our copy of a model to the CPU if its device has no float64."""
    return _moved(copy, torch.device("cpu")) if device_of(copy).type in _WITHOUT_FLOAT64 else copy


def to_users_device(result: Model, original: nn.Module) -> Model:
    """Move a result, in place, back to the device that `to_working_device` left."""
    device = device_of(original)
    return _moved(result, device) if device.type in _WITHOUT_FLOAT64 else result


def _moved(model: Model, device: torch.device) -> Model:
    # `Module.to` leaves out tensors that are plain attributes.
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                vars(module)[name] = value.to(device)
    return model.to(device)


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
