"""Running all the calibration batches through one model together, a layer at a time."""

from collections.abc import Iterable, Sequence

from secateurs._data.batches import Batch
from secateurs._data.spool import Spool
from secateurs._graph.trace.replay import Live, Program


class Cursor:
    """The intermediate tensors of every batch, each paused at some node of the model."""

    def __init__(self, programs: Sequence[Program], batches: Iterable[Batch]) -> None:
        self.programs = programs
        self._positions = [0] * len(programs)
        self._states: Spool[Live] = Spool()
        for program, batch in zip(programs, batches, strict=True):
            self._states.append(program.start(batch.call))

    def at(self, batch: int, position: int) -> Live | None:
        """Advance a batch to just before a node, and return its live tensors.

        Return None if the batch is already past that node, or cannot reach it.
        """
        program, start = self.programs[batch], self._positions[batch]
        if position < start:
            return None
        live = self._states[batch]
        if position == start:
            return live
        try:
            program.advance(live, start, position)
        except (RuntimeError, IndexError):
            if not program.trace.decisions:
                raise
            # New weights changed a decision, such as which boxes survive, and with it the shapes.
            self._positions[batch] = len(program.trace.nodes) + 1
            return None
        self._states[batch], self._positions[batch] = live, position
        return live

    def close(self) -> None:
        self._states.close()
