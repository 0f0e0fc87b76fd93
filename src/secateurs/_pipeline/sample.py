"""The parts of the calibration data that quantization looks at."""

import numpy as np

from secateurs._calibrate.statistics import Statistics, collect
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._graph.surgery.apply import plain
from secateurs._graph.trace.replay import Programs
from secateurs._pipeline.job import Job
from secateurs._runtimes.deployment import Deployment
from secateurs._runtimes.onnxruntime.sessions import Session

# So many rows of a typical layer, from no fewer than so many examples.
_FOR_ROUNDING = 16384, 64
_FOR_RANGES = 4096, 32


def rounding_statistics(job: Job, deployment: Deployment) -> Statistics:
    batches = _spread_evenly(job, *_FOR_ROUNDING)
    shown = job.progress.over(batches, "Collecting statistics for rounding")
    count = sum(batch.size for batch in batches)
    return collect(Programs(plain(deployment.model)), enumerate(shown), count, set())


def range_calls(job: Job, deployment: Deployment) -> list[Call]:
    """Those that the file takes, which at worst is only the timed one."""
    assert deployment.exported is not None
    session, calls = Session(deployment.exported.file, deployment.target), []
    for call in (batch.call for batch in _spread_evenly(job, *_FOR_RANGES)):
        if session.takes(call) or not job.examples.divisible:
            calls.append(call)
        else:
            calls += [call.rows([row]) for row in range(call.size)]
    return [*filter(session.takes, calls)] or [deployment.call]


def _spread_evenly(job: Job, rows: int, examples: int) -> list[Batch]:
    analysis, batches = job.analysis, job.examples.calibration
    typical = np.median([sites[0].rows for sites in analysis.layers.values()] or [1])
    share = max(examples, rows / typical * analysis.call.size) / job.examples.count
    count = int(np.clip(np.ceil(share * len(batches)), 1, len(batches)))
    return [batches[int((n + 0.5) * len(batches) / count)] for n in range(count)]
