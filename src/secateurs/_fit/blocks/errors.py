"""The error at the end of a cut model's block, as a function with a gradient."""

import copy
import math
from collections.abc import Callable, Collection
from functools import cache

import numpy as np
import torch
from torch import Tensor

from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._data.spool import Spool
from secateurs._fit.blocks.boundaries import (
    END,
    START,
    Boundaries,
    block_ends,
    boundaries,
    own_parameters,
)
from secateurs._fit.output_loss import mean_squares, without_padding
from secateurs._fit.repair.cursor import Cursor
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.replay import Program, Programs


class BlockErrors:
    """Blocks must be asked for in their order, since each batch's activations only move forward."""

    def __init__(
        self,
        programs: Programs,
        analysis: Analysis,
        kept: np.ndarray,
        factored: Collection[str],
        bfloat16: bool,
    ) -> None:
        self._programs = programs, Programs(analysis.plain_model, bfloat16=bfloat16)
        self._program = programs(analysis.call)
        self._boundaries: Callable[[Program], Boundaries] = cache(
            lambda program: boundaries(program.trace, program.layers, factored)
        )
        ours, theirs = self._boundaries(self._program), boundaries(analysis.trace, analysis.layers)
        self._kept: dict[str, dict[int, Tensor]] = {END: {}}
        for name in (ours.keys() & theirs.keys()) - {START, END}:
            (small,), (whole,) = ours[name].values, theirs[name].values
            labels = enumerate(analysis.flow.axes.get(whole, ()))
            axes = {
                n: torch.from_numpy(np.flatnonzero(kept[x])) for n, x in labels if x is not None
            }
            if small.shape == tuple(len(axes.get(n, range(x))) for n, x in enumerate(whole.shape)):
                self._kept[name] = {n: x for n, x in axes.items() if len(x) < whole.shape[n]}
        self.ends = block_ends(self._program, {x: ours[x] for x in ours if x in self._kept})
        cached = (sum(value.bytes for value in theirs[name].values) for name in self.ends)
        self.example_bytes = max(max(cached) / analysis.call.size, 1)

    def on(self, batches: Spool[Batch]) -> "BlockErrors":
        """Start both models on these batches, to which the errors' numbers then refer."""
        self._cursors = [
            Cursor([programs(batch.call) for batch in batches], batches)
            for programs in self._programs
        ]
        masks = (batch.call.kwargs.get("attention_mask") for batch in batches)
        self._masks = [Call((), {"attention_mask": mask}) for mask in masks]
        return self

    def close(self) -> None:
        for cursor in self._cursors:
            cursor.close()

    def parameters(self, start: str, end: str) -> list[str]:
        return own_parameters(self._program.trace, *self._span(self._program, start, end))

    def macs(self, start: str, end: str) -> int:
        """Return the block's multiply-adds, or 1 if it has none."""
        span = range(*self._span(self._program, start, end))
        sites = (x for each in self._program.layers.values() for x in each if x.node.index in span)
        return max(sum(site.rows * math.prod(site.weight.shape) for site in sites), 1)

    def of(self, start: str, end: str) -> Callable[[int], Tensor]:
        """Return the block's relative squared error, as a function of a batch's number."""
        student, teacher = self._cursors

        def error(batch: int) -> Tensor:
            program, original = student.programs[batch], teacher.programs[batch]
            first, last = self._span(program, start, end)
            position, values = self._boundaries(original)[end]
            with torch.no_grad():
                given, known = student.at(batch, first), teacher.at(batch, position)
            if given is None or known is None:
                raise LookupError(f"batch {batch} does not reach {end}")
            # An operator may work in place, and a deep copy keeps views of one tensor as views.
            live = dict(zip(given, copy.deepcopy([*given.values()]), strict=True))
            program.advance(live, first, last)
            pairs = zip(self._boundaries(program)[end].values, values, strict=False)
            errors = (
                self._relative(
                    program.tensor(ours, live), original.tensor(theirs, known), end, batch
                )
                for ours, theirs in pairs
                if theirs.dtype.is_floating_point and (end != END or ours.shape == theirs.shape)
            )
            return sum(errors, torch.zeros(()))

        return error

    def _span(self, program: Program, start: str, end: str) -> tuple[int, int]:
        found = self._boundaries(program)
        return found[start].position, found[end].position

    def _relative(self, found: Tensor, wanted: Tensor, end: str, batch: int) -> Tensor:
        for axis, index in self._kept[end].items():
            wanted = wanted.index_select(axis, index.to(wanted.device))
        if end != END:
            gap = without_padding(found.float() - wanted, self._masks[batch])
            return gap.square().mean() / wanted.float().square().mean().clamp_min(1e-24)
        finite, wanted = wanted.isfinite(), wanted.float()
        gap = without_padding((found.float() - wanted).where(finite, 0), self._masks[batch])
        return (gap.square() / mean_squares(wanted.where(finite, 0))).mean()
