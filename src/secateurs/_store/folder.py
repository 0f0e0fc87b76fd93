"""The names in a result's folder, and the checks that a folder can take a result."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from secateurs._errors import SecateursError
from secateurs._runtimes.registry import deployed_file

PLAN = "plan.json"
WEIGHTS = "model.safetensors"
REPORT = "report.json"
PAGE = "report.html"
PREPROCESSING = "preprocessing.json"
PROCESSOR = "processor"

HIDDEN_PREFIX = ".secateurs-"  # of the locks and unfinished work inside a folder
PENDING = f"{HIDDEN_PREFIX}pending"  # a complete result whose files are not all in place yet


class FolderInUseError(SecateursError):
    """The folder holds something that this save may not replace."""


def is_result(folder: Path) -> bool:
    return (folder / PLAN).is_file() and bool((folder / WEIGHTS).is_file() or deployed_file(folder))


def is_empty(folder: Path) -> bool:
    """Return whether the folder holds nothing but our hidden files and what a new volume has."""
    return folder.is_dir() and all(
        each.name.startswith(HIDDEN_PREFIX) or each.name == "lost+found"
        for each in folder.iterdir()
    )


def current(folder: Path) -> Path:
    """Return where the folder's complete result is. After a killed save, that may be elsewhere."""
    if (folder / PENDING).is_dir():
        return folder / PENDING
    # Version 0.1 moved the whole folder aside before it moved the new one in.
    resolved = folder.resolve()
    previous = resolved.parent / f".{resolved.name}.previous"
    return previous if not folder.exists() and previous.is_dir() else folder


def hidden_path(folder: Path, name: str) -> Path:
    """Return a path for our own use on the folder's file system, without creating the folder.

    It is inside the folder if that exists, because the parent of a mount point is another file
    system, and often read-only.
    """
    if folder.is_dir():
        return folder / f"{HIDDEN_PREFIX}{name}"
    return folder.with_name(f".{folder.name}.{name}")


def require_writable(folder: Path, overwrite: bool = True) -> None:
    """Check, before the long work, that a save to this folder can succeed."""
    with _as_unwritable(folder):
        require_replaceable(folder, overwrite)
    require_creatable(folder)


def require_creatable(folder: Path) -> None:
    with _as_unwritable(folder):
        resolved = folder.resolve()
        nearest = next(each for each in (resolved, *resolved.parents) if each.exists())
        tempfile.TemporaryDirectory(prefix=HIDDEN_PREFIX, dir=nearest).cleanup()


@contextmanager
def _as_unwritable(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SecateursError(f"'{folder}' cannot be written: {error.strerror}.") from error


def require_replaceable(folder: Path, overwrite: bool = True) -> None:
    """Check that the folder is new or empty, or holds a result that may be overwritten."""
    if is_result(current(folder)):
        if not overwrite:
            raise FolderInUseError(
                f"'{folder}' already holds a result. Pass --force to replace it."
            )
    elif folder.exists() and not is_empty(folder):
        raise FolderInUseError(
            f"'{folder}' exists and is not a saved result. Choose a new or an empty folder."
        )
