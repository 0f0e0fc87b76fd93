"""What a runtime is. To add one, subclass these in a folder, and name it in `target.py`.

`Runtime` and `Artifact` are all that the search and the saving know. A model that is called adds
`ModuleRuntime`, and one that generates adds `GeneratorRuntime` in `generation.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from torch import nn

from secateurs._data.calls import Call, Predictor
from secateurs._data.devices import torch_threads
from secateurs._errors import SecateursError, option
from secateurs._fit.statistics import LayerStatistics
from secateurs._graph.surgery.resize import Resize
from secateurs._progress import Progress
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.machine import CpuLoad, Machine, local_machine
from secateurs._runtimes.saving import Saved, SaveOptions
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import SHORT, Timing, TimingPair, time_side_by_side
from secateurs._runtimes.turns import Opener, Run
from secateurs._runtimes.workload import Workload

STATIC_INT8, DYNAMIC_INT8, INT4 = "static int8", "dynamic int8", "int4"
FLOAT16, BFLOAT16, FLOAT8 = "float16", "bfloat16", "float8"
COMPILE, COMPILED = "compile", "compiled "  # a method, and what it puts before a precision


class ExportError(SecateursError):
    """The model cannot be written as a runtime's file that gives the same outputs."""


class QuantizationError(SecateursError):
    """The runtime's quantizer or its kernels do not accept this graph."""


@dataclass(frozen=True)
class Quantization:
    """How to quantize a model."""

    precision: str
    float_layers: frozenset[str] = frozenset()  # the keys of the layers that are left as they are
    weight_bits: int = 8
    clip: float = 0.0  # the share of extreme activations that static ranges leave out
    most_bytes: float | None = None  # with a limit on the size, all other weights are packed too
    is_timed: bool = False
    is_draft: bool = False  # whether only its time and size matter

    @property
    def methods(self) -> list[str]:
        name = self.precision.split()[-1]
        return [name] * (name != "float") + [COMPILE] * self.precision.startswith(COMPILED)


@dataclass(frozen=True)
class LayerLoss:
    """The loss that quantizing one layer is predicted to add, and the layer's work."""

    key: str
    loss: float
    macs: int


@dataclass(frozen=True)
class DeclaredInput:
    shape: list[int | None]  # None for a dynamic axis
    dtype: np.dtype


@dataclass(frozen=True, eq=False, kw_only=True)
class Artifact:
    """A model in the form in which a runtime runs it."""

    model: nn.Module  # the float module that it was built from
    workload: Workload
    target: Target
    quantization: Quantization | None = None
    is_for_target: bool = True  # If not, no runtime was asked for, and nothing was measured.

    @property
    def file_name(self) -> str:
        """The file that the runtime opens in a result's folder."""
        return "model.onnx"

    @property
    def call(self) -> Call:
        """The typical example, which it was built for."""
        return self.workload.calls[0]

    @property
    def size(self) -> int:
        """The bytes of the files that a user would ship."""
        raise NotImplementedError

    @property
    def replaces_weights(self) -> bool:
        """Whether its folder cannot hold the float weights too."""
        return False

    @property
    def notes(self) -> Sequence[str]:
        """Limits of the artifact that the report must name."""
        return ()

    def runs(self, workload: Workload, at_its_best: bool = False) -> Sequence[Run]:
        """Load a new instance, and return a function for each timed call.

        At its best it is specialised to the timed shapes, as a user could build the original.
        """
        raise NotImplementedError

    def handed_over(self, model: nn.Module) -> nn.Module:
        """Give the result's own module, in place, a precision that no other file holds."""
        return model

    def with_model(self, model: nn.Module) -> Self:
        """Build another float model in the same way, or raise `ExportError`."""
        raise NotImplementedError

    def save(self, folder: Path, options: SaveOptions) -> Saved:
        raise NotImplementedError

    def saved_in(self, folder: Path, model: nn.Module, precision: str | None) -> Self:
        """Return the artifact that a result of the same job has saved there."""
        raise NotImplementedError


class Runtime:
    """Builds artifacts, times them and opens their files. The defaults suit this machine."""

    file_names: ClassVar[tuple[str, ...]] = ()  # in a result's folder. The first is opened.
    is_timed: ClassVar[bool] = True  # If not, what `time` returns is never shown.

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    def machine(self) -> Machine:
        return local_machine(self.target)

    @property
    def timing_notes(self) -> tuple[str, ...]:
        """What a report must say about every time that was measured here."""
        return ()

    @classmethod
    def claims(cls, file: Path) -> bool:
        """Whether this is a file in the runtime's own format."""
        return any(file.suffix.lower() == Path(name).suffix for name in cls.file_names[:1])

    def build(self, model: nn.Module, workload: Workload, tokenizer: Any = None) -> Artifact:
        raise NotImplementedError

    def open(self, file: Path) -> Any:
        """Open a file from any tool, for `audit` and `measure`."""
        raise NotImplementedError

    def time(self, original: Artifact, candidate: Artifact, instances: int = SHORT) -> TimingPair:
        """Time both in turns. The candidate may be the original itself."""
        load, others = CpuLoad(self.target), [] if candidate is original else [candidate]
        with torch_threads(self.target.threads):
            timings = self.timings(original, others, candidate.workload, instances)
        return TimingPair(timings[0], timings[-1], was_busy=load.was_high())

    def timings(
        self, original: Artifact, others: list[Artifact], workload: Workload, instances: int
    ) -> list[Timing]:
        openers = [partial(x.runs, workload, x is original) for x in (original, *others)]
        return time_side_by_side(openers, instances)


@dataclass(frozen=True, eq=False, kw_only=True)
class ModuleArtifact(Artifact):
    """An artifact that is called as its module is."""

    int8_layers: frozenset[str] = frozenset()  # the keys of the layers that multiply in 8 bits
    skips_unread_tokens: bool = False  # whether it does that even if its module does not

    @property
    def timed_call(self) -> Call:
        """The typical work that is timed, as a call of `model`."""
        return self.call

    @property
    def why_not_cut(self) -> str | None:
        """The reason why `with_model` would fail, for a file that was not built from the module."""
        return None

    def quick_draft(self, model: nn.Module) -> Self | None:
        """Build a model only to be timed, if there is a quicker way that gives the same time."""
        return None

    def only_to_time(self) -> Self:
        """Let go of what a timing does not need, since the search keeps all its drafts."""
        return self

    def with_resize(self, model: nn.Module, resize: Resize) -> Self | None:
        """Edit this artifact into that of `model`, which only resizes an input, if it can be."""
        return None

    def predictor(self, divisible: bool) -> Predictor:
        """If calls are `divisible` into examples, they run at the batch size that is timed."""
        raise NotImplementedError

    def as_module(self) -> nn.Module:
        """Return a module that computes the same, for a metric function to use and change."""
        raise NotImplementedError


class FileModule(nn.Module):
    """A runtime's file from any tool, which is called like a PyTorch module."""

    file: Path
    input_names: list[str]
    depends_on_batch = False  # whether an example's outputs depend on the others in its batch
    batch_size = 0  # Calls run in parts of this size, or whole if it is 0.

    def counts(self, call: Call) -> dict[str, Any]:
        """Return what is known of `size_mb`, `params` and the `macs` for one example."""
        raise NotImplementedError

    def opener(self, call: Call, may_resize: bool = True) -> Opener:
        """Time the call, with examples dropped or repeated if the file's batch size is fixed."""
        raise NotImplementedError

    def returning(self, like: Any) -> "FileModule":
        """Open the file again, to return its outputs in the structure of `like` if they fit it."""
        raise NotImplementedError


class Quantizer(Protocol):
    """Quantizes one float artifact, in any number of ways."""

    def calibrate(self, wanted: Quantization) -> Quantization | None:
        """Fill in the runtime's own settings. Return None if no layer suits the precision."""

    def layer_losses(self, quantization: Quantization) -> list[LayerLoss]:
        """List the layers that could be left in float, in the order in which they run."""

    def __call__(self, quantization: Quantization) -> ModuleArtifact: ...


class ModuleRuntime(Runtime):
    """A runtime for models that are called. It also times single layers, and may quantize."""

    precisions: tuple[str, ...] = ()
    operator_ns: float = 1500  # the rough overhead of running one operator
    fuses_convolutions: bool = False  # with their norm, residual sum and ReLU
    rounds_weights: bool = True  # whether its quantizer needs the layers' statistics
    runs_onnx: bool = False  # whether it opens ONNX files, beside any in a format of its own
    session: Any = None  # a `ForeignSession`, for a runtime whose artifact builds on ONNX Runtime's

    def build(self, model: nn.Module, workload: Workload, tokenizer: Any = None) -> ModuleArtifact:
        raise NotImplementedError

    def open(self, file: Path) -> FileModule:
        raise NotImplementedError

    @classmethod
    def declared_inputs(cls, file: Path) -> dict[str, DeclaredInput]:
        """Read a file's inputs, without the cost of opening it."""
        raise NotImplementedError

    @property
    def launches_kernels(self) -> bool:
        """Whether each operator takes a fixed time to start, however little it has to do."""
        return self.target.device != "cpu"

    def layer_times(self, kernels: Sequence[Kernel]) -> list[float]:
        """Return the milliseconds of each kernel, or NaN for one whose time is not known."""
        raise NotImplementedError

    def why_not_quantize(self, method: str, original: Artifact | None = None) -> str | None:
        """Return the reason if this precision's method cannot be used here, or on this artifact."""
        return (
            f"{method} lives only in a runtime's file, so it cannot run with "
            f"{option('runtime', self.target.runtime)}. Measure on onnxruntime, or keep to the "
            "methods 'prune' and 'lowrank'."
        )

    def prefers(self, method: str, original: Artifact | None) -> bool:
        """Whether "auto" tries this precision's method. A CPU computes float16 in float32."""
        return method != FLOAT16 or self.target.device != "cpu"

    def quantizer(
        self,
        artifact: ModuleArtifact,
        calls: Sequence[Call],
        statistics: Mapping[str, LayerStatistics],
    ) -> Quantizer:
        """`calls` give the ranges of activations. Without statistics, the quantized artifacts
        have the right size and speed, but are rounded roughly."""
        raise NotImplementedError

    def write_probe(
        self,
        model: nn.Module,
        calls: list[Call],
        precisions: list[str],
        folder: Path,
        progress: Progress,
    ) -> None:
        """Write the folder with which another machine measures itself. The first call is timed."""
        raise NotImplementedError
