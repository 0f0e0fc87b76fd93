"""Where time is measured."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from secateurs._errors import SecateursError, require_integer

_RUNTIMES = ("onnxruntime", "torch")


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """The runtime and the input on which speed is measured.

    Attributes:
        runtime: "onnxruntime" or "torch".
        device: "cpu", or a GPU such as "cuda:0".
        batch_size: How many examples one timed call takes.
        threads: The CPU threads for one call. None leaves the runtime's own default.
        inputs: One call's arguments, to time in place of a typical example. They are used as
            they are, whatever `batch_size` says.
        portable: Keep int8 weights to 7 bits, so that the file is as accurate on x86 CPUs without
            VNNI. On such a CPU that is done anyway.
    """

    runtime: str = "onnxruntime"
    device: str = "cpu"
    batch_size: int = 1
    threads: int | None = None
    inputs: Any = None
    portable: bool = False

    def __post_init__(self) -> None:
        if self.runtime not in _RUNTIMES:
            raise SecateursError(f"runtime must be one of {_RUNTIMES}, but got {self.runtime!r}.")
        try:
            kind = torch.device(self.device).type
        except (RuntimeError, TypeError):
            kind = None
        if kind not in ("cpu", "cuda"):
            raise SecateursError(f"device must be 'cpu' or 'cuda', but got {self.device!r}.")
        require_integer("batch_size", self.batch_size, 1)
        if self.threads is not None:
            require_integer("threads", self.threads, 1)


def as_target(given: Any) -> Target:
    if not isinstance(given, Target | None):
        raise SecateursError(f"target must be a secateurs.Target, but got {given!r}.")
    return given or Target()


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
