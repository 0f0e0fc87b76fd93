"""The original model with all that has been measured of it, which every method starts from."""

from dataclasses import dataclass
from functools import cached_property

from secateurs._calibrate.calibration import Calibration
from secateurs._calibrate.statistics import Statistics, collect
from secateurs._data.calls import Call
from secateurs._data.isolation import seeded
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.apply import plain
from secateurs._graph.trace.replay import Programs
from secateurs._runtimes.protocol import Artifact, Quantizer, Runtime

# Quantization looks at so many rows of a typical layer, from no fewer than so many examples.
_FOR_ROUNDING = 16384, 64
_FOR_RANGES = 4096, 32


@dataclass(frozen=True, eq=False)
class Baseline:
    analysis: Analysis
    calibration: Calibration
    statistics: Statistics
    runtime: Runtime
    artifact: Artifact

    @property
    def calls(self) -> list[Call]:
        """The calls that a cut model must still accept."""
        return [self.artifact.timed_call, self.calibration.batches[0].call]

    @cached_property
    def quantizer(self) -> Quantizer:
        return self.quantizer_for(self.artifact, self.statistics)

    def quantizer_for(self, artifact: Artifact, statistics: Statistics) -> Quantizer:
        batches = self.calibration.enough_for(self.analysis, *_FOR_RANGES)
        return self.runtime.quantizer(artifact, [each.call for each in batches], statistics.layers)


def rounding_statistics(
    artifact: Artifact, analysis: Analysis, calibration: Calibration
) -> Statistics:
    """Collect only what quantization needs, which takes far fewer examples than a repair does."""
    batches = calibration.enough_for(analysis, *_FOR_ROUNDING)
    count = sum(batch.size for batch in batches)
    with seeded(0):
        return collect(Programs(plain(artifact.model)), enumerate(batches), count, set())
