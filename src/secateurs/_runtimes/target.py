"""Where time is measured. This does not import torch, so a wrong flag is refused at once."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import Any

from secateurs._errors import SecateursError, option_name, require_integer

# Each is imported when it is first used, so that a runtime's library can be an optional extra.
RUNTIMES = {
    "onnxruntime": "secateurs._runtimes.onnxruntime.runtime:OnnxRuntime",
    "openvino": "secateurs._runtimes.openvino.runtime:OpenVinoRuntime",
    "litert": "secateurs._runtimes.litert.runtime:LiteRtRuntime",
    "torch": "secateurs._runtimes.pytorch.runtime:TorchRuntime",
}
GENERATING_RUNTIMES = {
    "onnxruntime": "secateurs._runtimes.onnxruntime.cached.runtime:CachedOnnxRuntime",
    "llama.cpp": "secateurs._runtimes.llamacpp.runtime:LlamaCppRuntime",
    "vllm": "secateurs._runtimes.vllm.runtime:VllmRuntime",
}
NEW_TOKENS = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """The runtime and the input on which speed is measured.

    Attributes:
        runtime: "onnxruntime", "openvino", "litert", "torch", "llama.cpp" or "vllm", which is not
            timed.
        device: "cpu", or a GPU such as "cuda:0".
        batch_size: How many examples one timed call takes.
        threads: The CPU threads for one call. None leaves the runtime's own default.
        inputs: One call's arguments, to time in place of a sample of the data. They are used as
            they are, whatever `batch_size` says.
        portable: Keep int8 weights to 7 bits, so that the file is as accurate on x86 CPUs without
            VNNI. False gives them 8 bits, unless this CPU is one of those.
        function: With `runtime="torch"`, a function of the model to time in place of one call,
            such as one that generates. It must do as much work whatever the weights are.
        profile: The `profile.json` of another machine, whose times `shrink` then predicts.
        new_tokens: Time the generation of so many tokens with a KV cache, in place of one call.
            The speed-up and the latency are then those of decoding one token. With llama.cpp it
            is 64 by default.
        prompt_tokens: The length of the prompt from which those are generated.
    """

    runtime: str = "onnxruntime"
    device: str = "cpu"
    batch_size: int = 1
    threads: int | None = None
    inputs: Any = None
    portable: bool = True
    function: Callable[[Any], Any] | None = None
    profile: str | PathLike[str] | None = None
    new_tokens: int | None = None
    prompt_tokens: int = 128

    def __post_init__(self) -> None:
        if self.runtime not in (names := (*(RUNTIMES | GENERATING_RUNTIMES),)):
            raise SecateursError(f"runtime must be one of {names}, but got {self.runtime!r}.")
        if not re.fullmatch(r"(cpu|cuda)(:(0|[1-9]\d*))?", str(self.device)):
            raise SecateursError(f"device must be 'cpu' or 'cuda', but got {self.device!r}.")
        kind = str(self.device).partition(":")[0]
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
        if self.runtime not in RUNTIMES and self.new_tokens is None:
            object.__setattr__(self, "new_tokens", NEW_TOKENS)
        require_integer("prompt_tokens", self.prompt_tokens, 1)
        if self.new_tokens is not None:
            require_integer("new_tokens", self.new_tokens, 1)
            self._require_one_sequence_on_a_cpu(kind)

    def _require_one_sequence_on_a_cpu(self, kind: str) -> None:
        if self.runtime not in GENERATING_RUNTIMES:
            raise SecateursError(
                "new_tokens is for ONNX Runtime and llama.cpp. To time generation in PyTorch, give "
                "a function, such as `lambda model: model.generate(ids)`."
            )
        others = {"device": kind != "cpu", "batch_size": self.batch_size > 1}
        others |= {name: getattr(self, name) is not None for name in ("inputs", "profile")}
        if name := next((name for name, is_given in others.items() if is_given), None):
            raise SecateursError(
                "Generation is timed for one sequence on this machine's CPU, so leave out "
                f"{option_name(name)}."
            )


def as_target(given: Any) -> Target:
    if not isinstance(given, Target | None):
        raise SecateursError(f"target must be a secateurs.Target, but got {given!r}.")
    return given or Target()


def require_no_prompt(target: Target | None) -> None:
    """Refuse a prompt's length for models that are called, and do not generate."""
    if target is not None and target.prompt_tokens != Target.prompt_tokens:
        raise SecateursError(
            f"{option_name('prompt_tokens')} is for timing generation. Leave it out, or give "
            f"{option_name('new_tokens')} too."
        )


def as_own_target(given: Any) -> Target:
    """Refuse a profile, for the calls that measure on this machine."""
    if (target := as_target(given)).profile is not None:
        raise SecateursError(
            "A profile serves only shrink. To measure on that machine, run `on_device.py check`."
        )
    return target
