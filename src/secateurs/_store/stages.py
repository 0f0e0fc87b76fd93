"""What `shrink` keeps in its workdir: the statistics, every timing, and the repaired weights."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache

from torch import nn

from secateurs._calibrate.moments import Gram
from secateurs._calibrate.statistics import LayerStatistics, OriginalRows, Statistics
from secateurs._data.models import stored_tensors
from secateurs._data.spool import Spool
from secateurs._progress import Progress
from secateurs._runtimes.timing import Timing, TimingPair
from secateurs._store.workdir import Workdir


def cached_statistics(workdir: Workdir, collect: Callable[[], Statistics]) -> Statistics:
    """`collect` must give the same each time. Rows are kept by layer, as not all fit in memory."""
    if workdir.folder is None:
        return collect()
    fresh = cache(collect)
    layers = workdir.remember(
        "statistics",
        lambda: fresh().layers,
        lambda layers: {key: packed_layer(each) for key, each in layers.items()},
        lambda stored: {key: unpacked_layer(each) for key, each in stored.items()},
    )
    rows: Spool[list[OriginalRows]] = Spool()
    for number, layer in enumerate(layers.values()):
        places = list(layer.places.values())
        part = _silent(workdir).remember(
            f"rows{number}",
            lambda places=places: {place: fresh().rows[place] for place in places},  # type: ignore[misc]
            lambda part: {place: [*map(vars, each)] for place, each in part.items()},
            lambda stored: {
                place: [OriginalRows(**x) for x in each] for place, each in stored.items()
            },
        )
        if not fresh.cache_info().currsize:
            for place, each in part.items():
                rows[place] = each
    return fresh() if fresh.cache_info().currsize else Statistics(layers, rows)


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


def packed_layer(layer: LayerStatistics) -> dict:
    return vars(layer) | {"inputs": vars(layer.inputs), "gradients": vars(layer.gradients)}


def unpacked_layer(stored: dict) -> LayerStatistics:
    layer = replace(LayerStatistics(**stored), inputs=Gram(), gradients=Gram())
    for name in ("inputs", "gradients"):
        vars(getattr(layer, name)).update(stored[name])
    return layer
