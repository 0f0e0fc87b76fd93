"""The original model with all that has been measured of it, which every method starts from."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from secateurs._data.batches import Batch
from secateurs._data.calls import Call, Predictor, as_call, checked_outputs
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError, worded
from secateurs._fit.calibration import Calibration, typical_rows
from secateurs._fit.output_loss import aligned, output_loss, spread_share
from secateurs._fit.precision import fast_products, passes_in_bfloat16, quick_exact_products
from secateurs._fit.statistics import LayerStatistics, Statistics, collect
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.apply import plain
from secateurs._graph.trace.replay import Programs
from secateurs._progress import Progress
from secateurs._runtimes.protocol import INT4, ExportError, ModuleArtifact, ModuleRuntime, Quantizer
from secateurs._runtimes.registry import open_runtime
from secateurs._runtimes.workload import sample_workload
from secateurs._store.memo import remembering

# Quantization looks at so many rows of a typical layer, from no fewer than so many examples.
_FOR_4_BITS, _FOR_8_BITS = (16384, 64), (4096, 32)
_FOR_RANGES = 4096, 32


@dataclass(frozen=True, eq=False)
class Baseline:
    analysis: Analysis
    calibration: Calibration
    runtime: ModuleRuntime
    artifact: ModuleArtifact
    collect_statistics: Callable[[], Statistics]
    progress: Progress
    tokenizer: Any = None
    methods: Collection[str] = ()  # the names of those that the search may use

    @cached_property
    def original_outputs(self) -> Predictor:
        run = partial(checked_outputs, model=throwaway(self.artifact.model))
        return remembering(quick_exact_products(self.artifact.model)(run))

    @property
    def bfloat16(self) -> bool:
        return passes_in_bfloat16(self.analysis, self.calibration)

    def loss(
        self,
        predict: Predictor,
        enough: float = math.inf,
        adjust: Callable[[Tensor, Tensor], Tensor] = aligned,
    ) -> float:
        """Return the mean over the validation examples, or over `enough` of them."""
        total, count = 0.0, 0
        for batch in self.calibration.validation or self.calibration.batches:
            expected = self.original_outputs(batch.call)
            total += output_loss(
                expected, [*map(adjust, expected, predict(batch.call))], batch.call
            )
            if (count := count + batch.size) >= enough:
                break
        return total / count

    def spread(self) -> float:
        """Return the share of the outputs' mean square that is not an offset of all the logits."""
        call = self.calibration.batches[0].call
        return min(map(spread_share, self.original_outputs(call)))

    def loss_of(self, model: nn.Module) -> float:
        duplicate = throwaway(model)
        return self.loss(lambda call: call.outputs(duplicate))

    @cached_property
    def statistics(self) -> Statistics:
        """Collected on first use, since that takes long and only a cut needs them."""
        return self.collect_statistics()

    @property
    def calls(self) -> list[Call]:
        """The calls that a cut model must still accept."""
        return [self.artifact.timed_call, self.calibration.batches[0].call]

    @cached_property
    def quantizer(self) -> Quantizer:
        return self.quantizer_for(self.artifact, has_original_layers=True)

    def quantizer_for(
        self, artifact: ModuleArtifact, has_original_layers: bool = False
    ) -> Quantizer:
        """Calibrate a quantizer, which takes far fewer examples than a repair does."""
        layers = self._original_rounding if has_original_layers else self._for_rounding(artifact)
        calls = [each.call for each in self.calibration.enough_for(self.analysis, *_FOR_RANGES)]
        return self.runtime.quantizer(artifact, calls, layers)

    @cached_property
    def _original_rounding(self) -> dict[str, LayerStatistics]:
        return self._for_rounding(self.artifact)

    def _for_rounding(self, artifact: ModuleArtifact) -> dict[str, LayerStatistics]:
        if not self.runtime.rounds_weights:
            return {}
        amounts = _FOR_4_BITS if INT4 in self.methods else _FOR_8_BITS
        batches = self.calibration.enough_for(self.analysis, *amounts)
        count = sum(batch.size for batch in batches)
        programs = Programs(plain(artifact.model), bfloat16=self.bfloat16)
        with fast_products(self.analysis, self.calibration), seeded(0):
            return collect(programs, enumerate(batches), count, set(), only_to_round=True).layers


def examples_for_8_bits(analysis: Analysis) -> int:
    """Return how many examples like the recorded one calibrate an 8-bit quantizer."""
    rows, examples = _FOR_8_BITS
    return max(examples, math.ceil(rows * analysis.call.size / typical_rows(analysis)))


def build_original(
    runtime: ModuleRuntime,
    analysis: Analysis,
    calibration: Calibration,
    held_out: Iterable[Batch],
    may_use_torch: bool,
    has_texts: bool,
) -> tuple[ModuleRuntime, ModuleArtifact, list[str]]:
    """Build the original for a sample of the calls. Return the runtime that did, and any notes."""
    model, target = analysis.model, runtime.target
    given, is_list = None, analysis.call.is_list
    size = getattr(model, "fixed_batch", 0) or target.batch_size  # An ONNX file keeps its own.
    size = size if calibration.divisible or is_list else None
    if target.inputs is not None:
        given = as_call(target.inputs, model, analysis.call.forward).fresh()
        given = replace(given, is_list=is_list)
        size = len(given.listed) or size
    workload = sample_workload(calibration.batches, held_out, size, has_texts)
    workload = replace(workload, calls=[given]) if given else workload
    for number, call in enumerate(workload.calls):  # A timing would not explain an error.
        checked_outputs(
            call.resized(1) if number and workload.divisible else call, throwaway(model)
        )
    try:
        return runtime, runtime.build(model, workload), []
    except ExportError as error:
        if not may_use_torch:
            flag = worded(python="target=Target(runtime='torch')", command_line="--runtime torch")
            raise SecateursError(
                f"{error} To measure in PyTorch instead, which has no int8, pass {flag}."
            ) from error
        note = f"{error} Size and latency are those in PyTorch."
    runtime = open_runtime(replace(target, runtime="torch"))
    return runtime, runtime.build(model, workload), [note]
