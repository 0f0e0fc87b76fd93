"""Where time is measured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch

from secateurs._errors import SecateursError, require_integer

# Each is imported when it is first used, so that a runtime's library can be an optional extra.
RUNTIMES = {
    "onnxruntime": "secateurs._runtimes.onnxruntime.runtime:OnnxRuntime",
    "torch": "secateurs._runtimes.pytorch:TorchRuntime",
}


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
        function: With `runtime="torch"`, a function of the model to time in place of one call,
            such as one that generates. It must do as much work whatever the weights are.
        profile: The `profile.json` of another machine, whose times `shrink` then predicts.
    """

    runtime: str = "onnxruntime"
    device: str = "cpu"
    batch_size: int = 1
    threads: int | None = None
    inputs: Any = None
    portable: bool = False
    function: Callable[[Any], Any] | None = None
    profile: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.runtime not in tuple(RUNTIMES):
            raise SecateursError(
                f"runtime must be one of {tuple(RUNTIMES)}, but got {self.runtime!r}."
            )
        try:
            kind = torch.device(self.device).type
        except (RuntimeError, TypeError):
            kind = None
        if kind not in ("cpu", "cuda"):
            raise SecateursError(f"device must be 'cpu' or 'cuda', but got {self.device!r}.")
        require_integer("batch_size", self.batch_size, 1)
        if self.threads is not None:
            require_integer("threads", self.threads, 1)
        if not (self.function is None or callable(self.function)):
            raise SecateursError(
                "function must be a function of the model, such as `lambda model: "
                f"model.generate(ids)`, but got {self.function!r}."
            )
        if self.function and self.runtime != "torch":
            raise SecateursError("A function runs Python code, so it needs runtime='torch'.")
        if not isinstance(self.profile, str | PathLike | None):
            raise SecateursError(f"profile must be a file's path, but got {self.profile!r}.")
        if self.profile is not None and (self.runtime, kind) != ("onnxruntime", "cpu"):
            raise SecateursError(
                "A profile holds the times of ONNX Runtime on a CPU, and no other."
            )


def as_target(given: Any) -> Target:
    if not isinstance(given, Target | None):
        raise SecateursError(f"target must be a secateurs.Target, but got {given!r}.")
    return given or Target()


def as_own_target(given: Any) -> Target:
    """Refuse a profile, for the calls that measure on this machine."""
    if (target := as_target(given)).profile is not None:
        raise SecateursError(
            "A profile serves only shrink. To measure on that machine, run `on_device.py check`."
        )
    return target


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
