"""Progress of long work, on standard error."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TextIO, TypeVar

from rich.console import Console
from rich.progress import track

from secateurs._clock import Clock

Item = TypeVar("Item")

_LONGEST_SILENCE = 10.0  # seconds


@dataclass
class _Stage:
    """What was said last. It is shared, since a process has one standard error."""

    message: str = "Starting"
    count: str = ""
    started: float = 0.0
    shown: float = 0.0  # when the latest line was printed
    has_bar: bool = False
    is_watched: bool = False


_stage = _Stage()


class Progress:
    def __init__(self, shown: bool, clock: Clock | None = None) -> None:
        self._console = Console(stderr=True, quiet=not shown, highlight=False, markup=False)
        self.clock = clock or Clock()

    def say(self, message: str) -> None:
        """Name the stage that begins."""
        self.tell(message)
        if not self._console.quiet:
            _stage.message, _stage.count, _stage.started = message, "", time.monotonic()

    def tell(self, finding: str) -> None:
        """Print a line within the present stage."""
        self._console.print(finding, soft_wrap=True)
        if not self._console.quiet:
            _stage.shown = time.monotonic()

    def over(self, items: Iterable[Item], description: str) -> Iterator[Item]:
        """Yield the items under a bar, or after one line where a bar cannot be redrawn."""
        self.say(description)
        if self._console.quiet:
            yield from items
        elif self._console.is_terminal:
            _stage.has_bar = True
            try:
                yield from track(items, "", console=self._console, transient=True)
            finally:
                _stage.has_bar = False
        else:
            total = f" of {len(items):,}" if isinstance(items, Sized) else ""
            for number, item in enumerate(items):
                _stage.count = f"{number:,}{total} done, "
                yield item

    @contextmanager
    def never_silent(self) -> Iterator[None]:
        """Inside the block, repeat the present stage whenever nothing has been said for a while."""
        if self._console.quiet or _stage.is_watched:
            yield
            return
        _stage.started = _stage.shown = time.monotonic()
        done, _stage.is_watched = threading.Event(), True
        with _standard_error() as stream:
            thread = threading.Thread(target=_repeat_stage, args=(stream, done), daemon=True)
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()
                _stage.is_watched = False


def _repeat_stage(stream: TextIO, done: threading.Event) -> None:
    while not done.wait(_LONGEST_SILENCE / 10):
        if (now := time.monotonic()) - _stage.shown >= _LONGEST_SILENCE and not _stage.has_bar:
            _stage.shown, seconds = now, now - _stage.started
            with suppress(OSError, ValueError):  # The log's reader may have gone.
                stream.write(f"  {_stage.message} ({_stage.count}{seconds:.0f} s so far)\n")
                stream.flush()


@contextmanager
def _standard_error() -> Iterator[TextIO]:
    """Yield a stream that stays open while an export silences the process's own."""
    with ExitStack() as stack:
        if (stream := sys.stderr) is sys.__stderr__ and stream is not None:
            stream = stack.enter_context(os.fdopen(os.dup(2), "w", errors="replace"))
        yield stream
