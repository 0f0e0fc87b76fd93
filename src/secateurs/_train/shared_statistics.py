"""Collecting statistics, each process from its share of the batches."""

import torch

from secateurs._data import trees
from secateurs._data.isolation import seeded
from secateurs._fit.calibration import Calibration
from secateurs._fit.precision import fast_products, passes_in_bfloat16
from secateurs._fit.repair.refit import refittable
from secateurs._fit.statistics import Statistics, collect
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.replay import Programs
from secateurs._process_group import ProcessGroup
from secateurs._progress import Progress

_ALONE = ProcessGroup()


def shared_statistics(
    analysis: Analysis,
    calibration: Calibration,
    seed: int,
    progress: Progress,
    processes: ProcessGroup = _ALONE,
) -> Statistics:
    """Collect the layers' statistics. Only the first process gets the sum over all batches."""
    numbers = range(processes.rank, len(calibration.batches), processes.size)
    batches = ((n, calibration.batches[n]) for n in progress.over(numbers, "Collecting statistics"))
    programs = Programs(analysis.plain_model, bfloat16=passes_in_bfloat16(analysis, calibration))
    with fast_products(analysis, calibration), seeded(seed):
        own = collect(programs, batches, calibration.count, refittable(analysis), seed)
    if processes.size == 1:
        return own
    device = next(analysis.model.parameters()).device
    # Layer by layer, as the rows of all would not fit in memory.
    keys_by_process = processes.all_gather(list(own.layers))
    for key in dict.fromkeys(key for keys in keys_by_process for key in keys):
        part = None
        if not processes.is_leader and key in own.layers:
            part = trees.mapped(torch.Tensor.cpu, own.state(key))
        parts = processes.all_gather(part)
        for each in filter(None, parts) if processes.is_leader else ():
            own.merge(key, trees.mapped(lambda tensor: tensor.to(device), each))
    return own
