"""How far each part of the outputs has moved, where a part is an output or a run of its channels.

It gives the metric for outputs that fit no task, and finds parts that were destroyed out of sight
of another metric.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from secateurs._audit.metrics.named import Columns, largest_relative_error
from secateurs._audit.outputs.alignment import OutputPair
from secateurs._audit.outputs.channel_runs import UNDIVIDED, ChannelRuns, find_runs, is_number
from secateurs._data.calls import Call
from secateurs._fit.output_loss import without_padding

# A part is destroyed when its squared error is this share of what a constant's would be.
_DESTROYED = 0.5
# An output that barely varies must also have moved by this share of its size, or become constant.
_LEAST_ERROR, _COLLAPSED, _ROUNDING = 0.05, 0.1, 1e-10


@dataclass(frozen=True)
class PartError:
    """The change in one output, or in one run of its channels, over all the examples."""

    output: str
    description: str  # such as "channels 4 to 9 of output 'head'"
    error: float  # root mean square, relative to the original's
    is_destroyed: bool  # it tells little more about the original's values than a constant would
    is_run: bool  # its output has other runs

    @property
    def has_lost_its_level(self) -> bool:
        """Whether it is about as far from the original's values as zero is."""
        return self.error**2 >= _DESTROYED


@dataclass
class _Totals:
    """The sums for one output."""

    name: str
    runs: ChannelRuns
    is_continuous: bool  # floats with a fixed place each, rather than classes or matched items
    # For each channel: entries, squared errors, and each model's values and their squares.
    channels: Tensor
    # For each batch: its first row, and each example's squared error and size in each run.
    batches: list[tuple[int, Tensor]] = field(default_factory=list)


class OutputErrors:
    """Accumulates the squared error and the squared size of every part, for each example."""

    def __init__(self, first: Sequence[OutputPair]) -> None:
        """The outputs of the first few batches decide how each is divided into runs."""
        self._runs = {
            name: find_runs([pair.original for pair in first if pair.name == name])
            for name in dict.fromkeys(pair.name for pair in first)
        }
        self._totals: dict[tuple[str, int | None], _Totals] = {}
        self._rows = 0

    def add(self, pairs: Sequence[OutputPair], call: Call) -> np.ndarray:
        """Add the outputs of one call, and return each example's own output error."""
        size = call.size
        sums: dict[tuple[str, int | None], Tensor] = {}
        for pair in pairs:
            if not pair.original.numel():
                continue
            runs = self._runs.get(pair.name, UNDIVIDED)
            runs = runs if runs.fits(pair.original) else UNDIVIDED
            if (key := (pair.name, runs.axis)) not in self._totals:
                is_continuous = pair.original.is_floating_point() and not pair.is_set
                channels = torch.zeros(6, len(runs.run_of), dtype=torch.float64)
                self._totals[key] = _Totals(pair.name, runs, is_continuous, channels)
            by_row = _channel_sums(pair, runs, call)
            self._totals[key].channels += by_row.sum(1)
            by_run = by_row.new_zeros(2, by_row.shape[1], runs.count)
            by_run.index_add_(2, runs.run_of, by_row[[1, 3]])
            sums.setdefault(key, by_run.new_zeros(2, size, runs.count))
            sums[key].index_add_(1, pair.examples, by_run)
        for key, each in sums.items():
            self._totals[key].batches.append((self._rows, each))
        self._rows += size
        joined = torch.cat([torch.zeros(2, size, 1, dtype=torch.float64), *sums.values()], 2)
        return largest_relative_error(*joined.numpy())

    def columns(self) -> tuple[Columns, Columns]:
        """The columns of the metric `output_error`, for the original and for the candidate."""
        tables = [torch.zeros(2, self._rows, 0, dtype=torch.float64)]
        for totals in self._totals.values():
            tables.append(torch.zeros(2, self._rows, totals.runs.count, dtype=torch.float64))
            for start, sums in totals.batches:
                tables[-1][:, start : start + sums.shape[1]] = sums
        errors, sizes = torch.cat(tables, 2).numpy()
        return (
            {"part_errors": np.zeros_like(errors), "part_sizes": sizes},
            {"part_errors": errors, "part_sizes": sizes},
        )

    def unseen_by_agreement(self, name: str, wins: np.ndarray) -> float:
        """The squared relative error of an output that changes none of its largest channels.

        Noise does change them. A gain or an offset does not, nor any error in a channel that is
        never the largest. `wins` says how often each is.
        """
        channels = next(each.channels for each in self._totals.values() if each.name == name)
        errors, old, old_squares, new, new_squares = channels[1:] / channels[0].clamp(min=1)
        spreads = (torch.stack([old_squares - old**2, new_squares - new**2])).clamp(min=0).sqrt()
        unseen = (new - old).square() + (spreads[1] - spreads[0]).square()
        if len(wins) == len(unseen):
            unseen = unseen.where(torch.from_numpy(wins > 0), errors)
        return float(unseen.sum() / old_squares.sum().clamp(min=1e-24))

    def parts(self) -> list[PartError]:
        return [
            _part_error(totals, run)
            for totals in self._totals.values()
            for run in range(totals.runs.count)
        ]


def describe_output(name: str) -> str:
    """An output in words, by its key or by its position from 0."""
    return f"output {name}" if name.isdecimal() else f"output '{name}'" if name else "the output"


def _channel_sums(pair: OutputPair, runs: ChannelRuns, call: Call) -> Tensor:
    """The six sums of `_Totals.channels` for each row, as (6, rows, channels)."""
    old, new = pair.original.double(), pair.candidate.double()
    counts = without_padding(is_number(old), call)
    old, new = old.where(counts, 0), new.where(counts & is_number(new), 0)

    def summed(values: Tensor) -> Tensor:
        return runs.by_channel(values).sum(1, dtype=torch.float64)

    if pair.original.is_floating_point():
        errors = summed((new - old).square())
    else:
        # Integers are classes or indices, which are equal or not.
        errors, old, new = summed(old != new), (old != 0).double(), (new != 0).double()
    moments = [summed(each**power) for each in (old, new) for power in (1, 2)]
    return torch.stack([summed(counts), errors, *moments])


def _part_error(totals: _Totals, run: int) -> PartError:
    count, errors, old, old_squares, new, new_squares = totals.channels[
        :, totals.runs.run_of == run
    ]
    squared_error, size = float(errors.sum()), float(old_squares.sum())
    error = float(largest_relative_error(np.array([squared_error]), np.array([size])))
    is_destroyed = size > 0 and error**2 >= _DESTROYED
    if totals.is_continuous and size > 0:
        variance = float((old_squares - old.square() / count.clamp(min=1)).sum())
        remaining = float((new_squares - new.square() / count.clamp(min=1)).sum())
        varies = variance > _ROUNDING * size
        is_visible = error >= _LEAST_ERROR or remaining <= _COLLAPSED * variance
        is_destroyed |= varies and is_visible and squared_error >= _DESTROYED * variance
    description = describe_output(totals.name)
    if is_run := totals.runs.count > 1:
        description = f"{totals.runs.describe(run)} of {description}"
    return PartError(totals.name, description, error, is_destroyed, is_run)
