"""Progress of long work, on standard error."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


class Progress:
    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, highlight=False, markup=False)

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def over(self, items: Iterable[Item], description: str) -> Iterator[Item]:
        """Yield the items under a bar, or after one line where a bar cannot be redrawn."""
        self.say(description)
        if self._console.is_terminal and not self._console.quiet:
            yield from track(items, "", console=self._console, transient=True)
        else:
            yield from items
