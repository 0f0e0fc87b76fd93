"""Temporary folders, and the error for a disk that has no room for them."""

import errno
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from secateurs._errors import SecateursError, summarise

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LEAST_FREE_BYTES = 2**16


class Scratch:
    """A temporary folder that is removed by `close`, or when this object is garbage collected."""

    def __init__(self) -> None:
        try:
            self.path = Path(tempfile.mkdtemp(prefix="secateurs-"))
        except OSError as error:
            raise temporary_folder_error(error) from error
        self.close = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@contextmanager
def explaining_full_disk() -> Iterator[None]:
    """Turn a library's error for a full disk into one that names the temporary folder."""
    try:
        yield
    except SecateursError:
        raise
    except Exception as error:
        if not is_full_disk(error):
            raise
        raise temporary_folder_error(error) from error


def is_full_disk(error: BaseException) -> bool:
    """Return whether a write that found no room caused this error."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            return True
        cause = cause.__context__
    # NumPy and ONNX Runtime report a failed write without its error number.
    folder = Path(tempfile.tempdir or "")
    return folder.is_dir() and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES


def temporary_folder_error(error: BaseException) -> SecateursError:
    # `gettempdir` itself fails if no candidate folder takes a file.
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "the system's temporary folder")
    return SecateursError(
        f"A file could not be written ({summarise(error)}). secateurs keeps its temporary files "
        f"in '{folder}'. Free some space there, or set TMPDIR to a folder with more room."
    )


def require_disk(needed: float) -> None:
    if (free := shutil.disk_usage(folder := tempfile.gettempdir()).free) < needed:
        raise SecateursError(
            f"This job needs about {needed / 1e9:.3g} GB of temporary files, but '{folder}' has "
            f"{free / 1e9:.3g} GB free. Free some space, or set TMPDIR to a folder with more room."
        )
