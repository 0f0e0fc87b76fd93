"""Replacing a folder so that a reader finds the old one or the new one, whole."""

import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from secateurs._errors import SecateursError

PLAN = "plan.json"
WEIGHTS = "model.safetensors"
REPORT = "report.json"
PAGE = "report.html"
_OURS = {PLAN, WEIGHTS, REPORT, PAGE, "model.onnx", "model.onnx.data"}

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def is_result(folder: Path) -> bool:
    return (folder / PLAN).is_file() and (folder / WEIGHTS).is_file()


def require_writable(folder: Path) -> None:
    """Before the long work, that a save to this folder can succeed."""
    try:
        require_replaceable(folder)
        nearest = next(each for each in folder.resolve().parents if each.exists())
        tempfile.TemporaryDirectory(dir=nearest).cleanup()
    except OSError as error:
        raise SecateursError(f"'{folder}' cannot be written: {error.strerror}.") from error


def require_replaceable(folder: Path) -> None:
    if folder.exists() and not is_result(folder) and (folder.is_file() or any(folder.iterdir())):
        raise SecateursError(
            f"'{folder}' exists and is not a saved result. Choose a new or an empty folder."
        )
    if Path.cwd().is_relative_to(folder.resolve()):
        raise SecateursError("Saving would replace the current folder. Choose one inside it.")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to fill. It takes the place of `folder` only if all goes well."""
    folder = folder.resolve()
    require_replaceable(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{folder.name}.saving-"
    for each in folder.parent.iterdir():
        if each.name.startswith(prefix):
            _remove_if_abandoned(each)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch,
        FileLock(Path(scratch, "lock")),
    ):
        staging = Path(scratch, "new")
        if folder.exists():
            # What the user has put beside the result, such as a tokenizer, stays.
            shutil.copytree(
                folder,
                staging,
                symlinks=True,
                ignore=lambda at, _: _OURS if Path(at) == folder else (),
            )
        staging.mkdir(exist_ok=True)
        yield staging
        for file in (staging / name for name in _OURS if (staging / name).exists()):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        _swap_in(staging, folder)


def _remove_if_abandoned(scratch: Path) -> None:
    """A lock ends with its process, which tells a save that was killed from one that runs."""
    if (scratch / "new").is_dir():
        with suppress(OSError), FileLock(scratch / "lock", timeout=0):
            shutil.rmtree(scratch)


def current(folder: Path) -> Path:
    """The folder, or where it waits if a save was killed between its two renames."""
    waiting = _previous(folder.resolve())
    return waiting if not folder.exists() and waiting.is_dir() else folder


def _previous(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.previous")


def _swap_in(staging: Path, folder: Path) -> None:
    previous = _previous(folder)
    if not folder.exists():
        staging.rename(folder)
    elif not _exchange(staging, folder):
        shutil.rmtree(previous, ignore_errors=True)
        folder.rename(previous)
        try:
            staging.rename(folder)
        except BaseException:
            previous.rename(folder)
            raise
    shutil.rmtree(previous, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, which Linux can do on most file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0
