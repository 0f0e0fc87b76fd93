"""The device and the threads that work runs on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from secateurs._data import trees
from secateurs._errors import SecateursError, option, summarise

Model = TypeVar("Model", bound=nn.Module)
Tree = TypeVar("Tree")

CPU = torch.device("cpu")
_WITHOUT_FLOAT64 = ("mps",)


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter, or the CPU if it has none."""
    return next((each.device for each in model.parameters()), CPU)


def read_work_device(given: Any) -> torch.device | None:
    if given is None:
        return None
    try:
        device = torch.zeros(1, dtype=torch.float64, device=given).device
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each kind of device fails in its own way.
        raise SecateursError(
            f"{option('work_device', given)} cannot be used ({summarise(error)}). Name 'cpu', or "
            "a GPU such as 'cuda:0'."
        ) from error
    return device


def default_work_device(model: nn.Module | None = None) -> torch.device:
    """Return the GPU that the model is on, or else the current one, or else the CPU."""
    if model is not None and (own := device_of(model)).type not in ("cpu", *_WITHOUT_FLOAT64):
        return own
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or found.type in _WITHOUT_FLOAT64:
        return CPU
    return torch.device(found.type, torch.get_device_module(found).current_device())


def free_bytes(device: torch.device) -> int:
    """Return what a GPU can still give us, which includes what torch holds and does not use."""
    gpu = torch.get_device_module(device)
    return gpu.mem_get_info(device)[0] + gpu.memory_reserved(device) - gpu.memory_allocated(device)


def has_room(device: torch.device, size: int = 0) -> bool:
    """Whether a GPU can keep `size` more bytes, and leave half of its memory for the work."""
    gpu = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    return gpu is not None and free_bytes(device) > gpu.memory_allocated(device) + 2 * size


def is_out_of_memory(error: BaseException | None) -> bool:
    """The model's own errors reach us as the causes of ours."""
    is_own = isinstance(error, torch.OutOfMemoryError)
    return error is not None and (is_own or is_out_of_memory(error.__cause__))


def with_float64(copy: Model) -> Model:
    """Move our copy of a model to the CPU if its device, such as Apple's, has no float64."""
    return moved(copy, CPU) if device_of(copy).type in _WITHOUT_FLOAT64 else copy


def moved(model: Model, device: torch.device) -> Model:
    """Move a model in place, with the plain tensor attributes that `Module.to` leaves out."""
    if device_of(model) == device:
        return model
    own = {id(each) for each in model.parameters()}
    for module in model.modules():
        for name, value in vars(module).items():
            if any(id(each) not in own for each in trees.tensors(value)):
                vars(module)[name] = trees.mapped(
                    lambda each: each if id(each) in own else each.to(device), value
                )
    return model.to(device)


def on_device(tree: Tree, device: torch.device) -> Tree:
    return trees.mapped(lambda tensor: tensor.to(device), tree)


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
