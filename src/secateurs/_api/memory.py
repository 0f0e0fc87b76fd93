"""Sizing batches to fit in memory, and refusing at the start a job that would not fit."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from secateurs._data.batches import count_values
from secateurs._data.devices import has_bfloat16
from secateurs._data.spool import MEMORY_BYTES
from secateurs._errors import SecateursError
from secateurs._fit.moments import TOO_WIDE
from secateurs._fit.statistics import GRAM_BYTES
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.sites import Site

_OVERRIDE = "SECATEURS_MEMORY_GB"
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Of the weights that layers multiply by, and of tables, which stay out of the quantizer's graphs.
_HELD_COPIES = 2, 1
_EXPORT_COPIES = 4, 2  # while a file is written, quantized or opened
_GRAM_COPIES = 6  # of the widest layer's, while it is factored
_WIDEST_GRADIENT_GRAM = 2048
_SPOOLS = 4
# The exporter's objects, and oneDNN's compiled kernels where it has them for bfloat16. A small
# model gives rise to few of either.
_EXPORTER_BYTES, _KERNEL_BYTES, _LIBRARY_COPIES = 0.2e9, 1e9, 50
_ACTIVATION_BYTES = 200e6  # of one batch, in all layers together
_LARGEST_BATCH = 32


def batch_size_for(analysis: Analysis) -> int:
    return int(
        min(_LARGEST_BATCH, max(1, _ACTIVATION_BYTES // max(_activation_bytes(analysis), 1)))
    )


def input_values_for(analysis: Analysis) -> float:
    """Return how large a batch's inputs may be. Texts can be many times as long as the example."""
    each_value = (
        _activation_bytes(analysis) * analysis.call.size / max(count_values(analysis.call), 1)
    )
    return 2 * _ACTIVATION_BYTES / max(each_value, 1)


def require_memory(analysis: Analysis, batch_size: int) -> float:
    """Return the estimate of this process's peak, in bytes."""
    needs, free = _needs(analysis, batch_size), _available()
    if (total := sum(needs.values())) > free:
        parts = ", ".join(f"{size / 1e9:.2g} GB for {use}" for use, size in needs.items())
        raise SecateursError(
            f"This job needs about {total / 1e9:.3g} GB more memory ({parts}), but "
            f"{free / 1e9:.3g} GB are free. Close other programs, use a larger machine or smaller "
            "inputs, or shrink one part of the model at a time. "
            f"To try anyway, set the environment variable {_OVERRIDE}={math.ceil(total / 1e9)}."
        )
    return psutil.Process().memory_info().rss + total


def _needs(analysis: Analysis, batch_size: int) -> dict[str, float]:
    """Estimate the bytes of main memory that are needed beyond those in use now."""
    tensors = analysis.tensors.values()
    weights = float(sum(each.nbytes for each in tensors))
    multiplied = min(sum(sites[0].weight.bytes for sites in analysis.layers.values()), weights)
    held, exporting = (
        of_layers * multiplied + of_tables * (weights - multiplied)
        for of_layers, of_tables in (_HELD_COPIES, _EXPORT_COPIES)
    )
    libraries = _EXPORTER_BYTES + _KERNEL_BYTES * has_bfloat16(torch.device("cpu"))
    needs = {
        "copies of the weights": held,
        "the libraries' caches": min(libraries, _LIBRARY_COPIES * weights),
    }
    steps = {"exporting": exporting}  # which never run at the same time
    if all(tensor.is_cpu for tensor in tensors):
        grams = [size for sites in analysis.layers.values() for size in _gram_bytes(sites[0])]
        batch = _activation_bytes(analysis) * batch_size
        needs["the layers' statistics"] = sum(min(each, GRAM_BYTES) for each in grams)
        needs["cached activations"] = _SPOOLS * min(MEMORY_BYTES, 8 * batch)
        steps["a batch's activations and gradients"] = 2 * batch
        steps["solving the widest layer"] = _GRAM_COPIES * max(grams, default=0)
    largest = max(steps, key=steps.__getitem__)
    return needs | {largest: steps[largest]}


def _activation_bytes(analysis: Analysis) -> float:
    """Add up the activations of one example."""
    trace = analysis.trace
    made = {v for n in trace.nodes if not n.op.is_view and not n.mutates for v in n.outputs}
    return sum(value.bytes for value in made if value in trace.varying) / analysis.call.size


def _gram_bytes(site: Site) -> tuple[float, float]:
    """Return the sizes of the Gram matrices of the inputs and of the gradients."""
    weights, columns = math.prod(site.weight.shape), max(site.columns, 1)
    groups = getattr(site.form, "groups", 1)
    outputs = weights / columns / groups
    inputs = columns**2 if columns <= TOO_WIDE else TOO_WIDE**2 / 3
    gradients = outputs**2 if outputs <= _WIDEST_GRADIENT_GRAM else outputs
    return 4 * groups * inputs, 4 * groups * gradients


def _available() -> float:
    if given := os.environ.get(_OVERRIDE):
        try:
            return float(given) * 1e9
        except ValueError:
            raise SecateursError(f"{_OVERRIDE} must be a number, but is {given!r}.") from None
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """Yield the room under each container limit. Cached files count as free."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:
            root, limit, used = _CGROUPS, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            root, limit, used = _CGROUPS / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (root / each for each in (own, *own.parents)):
            # Without a limit, the file is missing or says "max".
            with contextlib.suppress(OSError, ValueError, KeyError):
                usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield int((group / limit).read_text()) - int(usage[used])
