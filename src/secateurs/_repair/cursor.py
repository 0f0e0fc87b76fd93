"""All the calibration batches, paused part of the way through one model."""

from collections.abc import Iterable, Sequence

from secateurs._data.batches import Batch
from secateurs._data.spool import Spool
from secateurs._graph.trace.replay import Live, Program


class Cursor:
    def __init__(self, programs: Sequence[Program], batches: Iterable[Batch]) -> None:
        self.programs = programs
        self._positions = [0] * len(programs)
        self._states: Spool[Live] = Spool()
        for program, batch in zip(programs, batches, strict=True):
            self._states.append(program.start(batch.call))

    def at(self, batch: int, position: int) -> Live | None:
        """The live tensors just before a node. None if the batch is past it or cannot get there."""
        program, start = self.programs[batch], self._positions[batch]
        if position < start:
            return None
        live = self._states[batch]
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
