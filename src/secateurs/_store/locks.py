"""Locks on a result's folder. A lock ends with its process, even if that is killed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from secateurs._store.folder import FolderInUseError, hidden_path


@contextmanager
def locked(file: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock file, and remove it afterwards."""
    with FileLock(file, timeout=-1 if wait else 0):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot remove an open file, and filelock does it
                file.unlink()


@contextmanager
def reserved(folder: Path, overwrite: bool) -> Iterator[None]:
    """Reserve the folder for a long run, so that a second run is refused before it does any work.

    A run that may overwrite goes ahead without the reservation.
    """
    file = hidden_path(folder.resolve(), "reserved")
    file.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(file, wait=False))
        except Timeout:
            if not overwrite:
                raise FolderInUseError(
                    f"Another run is making a result for '{folder}'. Choose another folder, or "
                    "pass --force to let the run that ends last replace the other's result."
                ) from None
        yield
