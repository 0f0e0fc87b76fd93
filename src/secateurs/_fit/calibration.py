"""The examples that choose and repair a cut."""

import math
from dataclasses import dataclass

import numpy as np

from secateurs._data.batches import Batch, count_values
from secateurs._data.spool import Spool
from secateurs._graph.analysis import Analysis

LARGE_MACS = 3e8  # for one example. A pass over a thousand then takes more than a few seconds.


def is_large(analysis: Analysis) -> bool:
    sites = [site for each in analysis.layers.values() for site in each]
    macs = sum(site.rows * math.prod(site.weight.shape) for site in sites)
    return macs / analysis.call.size > LARGE_MACS


def typical_rows(analysis: Analysis) -> float:
    """Return the median number of rows that a layer gets in the recorded call."""
    return float(np.median([max(x[0].rows, 1) for x in analysis.layers.values()] or [1]))


@dataclass(frozen=True)
class Calibration:
    batches: Spool[Batch]
    count: int  # of the examples in `batches`
    validation: Spool[Batch]  # some of those examples, which the repair never fits
    divisible: bool  # whether a batch can be divided into examples
    values: int  # in the inputs of all the batches

    def enough_for(self, analysis: Analysis, rows: int, examples: int) -> list[Batch]:
        """Pick evenly spread batches that give a typical layer so many rows and examples."""
        # Rows grow with the inputs, and the recorded example may be one of the shortest.
        share = max(
            examples / self.count,
            rows / typical_rows(analysis) * count_values(analysis.call) / max(self.values, 1),
        )
        total = len(self.batches)
        count = int(np.clip(np.ceil(share * total), 1, total))
        return [self.batches[int((n + 0.5) * total / count)] for n in range(count)]
