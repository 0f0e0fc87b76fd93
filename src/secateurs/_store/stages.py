"""What `shrink` keeps in its workdir: the statistics, every timing, and the repaired weights."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial

from torch import nn

from secateurs._data.models import stored_tensors
from secateurs._data.spool import Spool
from secateurs._fit.statistics import Statistics
from secateurs._progress import Progress
from secateurs._runtimes.timing import Timing, TimingPair
from secateurs._store.workdir import Workdir


def cached_statistics(workdir: Workdir, collect: Callable[[], Statistics]) -> Statistics:
    """`collect` must give the same each time. Each layer has a file, as not all fit in memory."""
    if workdir.folder is None:
        return collect()
    fresh, resumed = cache(collect), Statistics({}, Spool())

    def state_of(key: str) -> dict:
        return fresh().state(key)

    keys = workdir.remember("statistics", lambda: [*fresh().layers], dict.fromkeys, list)
    for number, key in enumerate(keys):
        state = _silent(workdir).remember(f"layer{number}", partial(state_of, key), dict, dict)
        if not fresh.cache_info().currsize:
            resumed.merge(key, state)
    return fresh() if fresh.cache_info().currsize else resumed


def cached_timing(workdir: Workdir, name: str, measure: Callable[[], TimingPair]) -> TimingPair:
    """With the same timings, a resumed search makes the same choices."""
    return _silent(workdir).remember(
        f"timing-{name}",
        measure,
        asdict,
        lambda x: TimingPair(
            Timing(**x["original"]), Timing(**x["candidate"]), was_busy=x["was_busy"]
        ),
    )


def cached_repair(
    workdir: Workdir, name: str, model: nn.Module, repair: Callable[[], None]
) -> None:
    """`repair` changes the model in place, and so does resuming."""

    def restore(stored: dict) -> None:
        for key, tensor in stored_tensors(model).items():
            tensor.copy_(stored[key])

    def pack(_: None) -> dict:
        return {key: tensor.detach() for key, tensor in stored_tensors(model).items()}

    workdir.remember(f"repair-{name}", repair, pack, restore)


def _silent(workdir: Workdir) -> Workdir:
    return replace(workdir, progress=Progress(shown=False))
