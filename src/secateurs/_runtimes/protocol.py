"""What the search needs from a runtime. To add one, implement these and name it in `target.py`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._errors import SecateursError
from secateurs._fit.statistics import LayerStatistics
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.machine import CpuLoad, Machine, local_machine
from secateurs._runtimes.target import Target, torch_threads
from secateurs._runtimes.timing import Run, Timing, TimingPair, time_side_by_side

if TYPE_CHECKING:
    from secateurs._runtimes.onnxruntime.export import Export

STATIC_INT8, DYNAMIC_INT8, INT4 = "static int8", "dynamic int8", "int4"
FLOAT16 = "float16"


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


@dataclass(frozen=True)
class LayerLoss:
    """The divergence that quantizing one layer is predicted to add, and the layer's work."""

    key: str
    loss: float
    macs: int


class ArtifactPredictor(Protocol):
    """Runs an artifact on calls."""

    @property
    def notes(self) -> list[str]:
        """What the report must say about the calls that it has run."""

    def __call__(self, call: Call) -> list[Tensor]: ...


class Artifact(Protocol):
    """A model in the form in which a runtime runs it."""

    @property
    def model(self) -> nn.Module:
        """The float module that it was built from."""

    @property
    def call(self) -> Call:
        """The example that it was built for."""

    @property
    def timed_call(self) -> Call:
        """The work that is timed, as a call of `model`."""

    @property
    def quantization(self) -> Quantization | None: ...

    @property
    def int8_layers(self) -> frozenset[str]:
        """The keys of the layers that multiply in 8 bits."""

    @property
    def size(self) -> int:
        """The bytes of the files that a user would ship."""

    @property
    def notes(self) -> Sequence[str]:
        """Limits of the artifact that the report must name."""

    @property
    def exported(self) -> "Export | None":
        """The ONNX file for a result to save. Without one, saving exports the model."""

    def with_model(self, model: nn.Module) -> "Artifact":
        """Build another float model in the same way."""

    def quick_draft(self, model: nn.Module) -> "Artifact | None":
        """Build a model only to be timed, if there is a quicker way that gives the same time."""

    def open(self) -> Run:
        """Load a new instance, and return a function that runs the timed work once."""

    def open_at_its_best(self) -> Run:
        """Like `open`, but specialised to the timed shapes, as a user could build the original."""

    def predictor(self, divisible: bool) -> ArtifactPredictor:
        """If calls are `divisible` into examples, they run at the batch size that is timed."""

    def as_module(self) -> nn.Module:
        """Return a module that computes the same, for a metric function to use and change."""


class Quantizer(Protocol):
    """Quantizes one float artifact, in any number of ways."""

    def calibrate(self, wanted: Quantization) -> Quantization | None:
        """Fill in the runtime's own settings. Return None if no layer suits the precision."""

    def layer_losses(self, quantization: Quantization) -> list[LayerLoss]:
        """List the layers that could be left in float, in the order in which they run."""

    def __call__(self, quantization: Quantization) -> Artifact: ...


class Runtime(Protocol):
    """Builds artifacts and times them. The defaults suit a runtime on this machine."""

    target: Target
    precisions: tuple[str, ...] = ()
    operator_ns: float  # the rough overhead of running one operator
    fuses_convolutions: bool = False  # with their norm, residual sum and ReLU

    @property
    def machine(self) -> Machine:
        return local_machine(self.target)

    def build(self, model: nn.Module, example: Call, others: Sequence[Call] = ()) -> Artifact:
        """`others` are calls of other shapes, which the artifact should accept too."""

    def layer_times(self, kernels: Sequence[Kernel]) -> list[float]:
        """Return the milliseconds of each kernel, or NaN for one whose time is not known."""

    def time(self, original: Artifact, candidate: Artifact, is_rough: bool = False) -> TimingPair:
        """Time both in turns. The candidate may be the original itself."""
        load, others = CpuLoad(self.target), [] if candidate is original else [candidate]
        with torch_threads(self.target.threads):
            timings = self.timings(original, others, is_rough)
        return TimingPair(timings[0], timings[-1], was_busy=load.was_high())

    def timings(self, original: Artifact, others: list[Artifact], is_rough: bool) -> list[Timing]:
        openers = [original.open_at_its_best, *(each.open for each in others)]
        return time_side_by_side(openers, is_rough=is_rough)

    def why_not_quantize(self, method: str, original: Artifact | None = None) -> str | None:
        """Return the reason if this precision's method cannot be used here, or on this artifact."""

    def quantizer(
        self,
        artifact: Artifact,
        calls: Sequence[Call],
        statistics: Mapping[str, LayerStatistics],
    ) -> Quantizer:
        """`calls` give the ranges of activations. Without statistics, the quantized artifacts
        have the right size and speed, but are rounded roughly."""
        raise QuantizationError(f"{self.target.runtime} has no quantized kernels.")
