"""Reading and writing a checkpoint or a finished stage. A file is complete, or it is ignored."""

import contextlib
import os
import uuid
import warnings
import zipfile
from pathlib import Path

import torch

from secateurs._errors import summarise


def read_stage(file: Path) -> dict | None:
    """Return the file's content, or None if it is missing or damaged."""
    # zipfile and torch raise many kinds of error for a damaged file.
    with contextlib.suppress(Exception):
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                return None
        # Not memory-mapped: Windows cannot replace a mapped file with the next checkpoint.
        return dict(torch.load(file, weights_only=True, mmap=False))
    return None


def write_stage(file: Path, content: dict) -> None:
    """Replace the file in one step. If that fails, warn, and leave any older file as it is."""
    unfinished = file.with_name(f"{file.name}-{uuid.uuid4().hex}")
    leftovers = [unfinished]
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("wb") as stream:
            torch.save(content, stream)
            stream.flush()
            os.fsync(stream.fileno())
        # Another run that finishes the same stage first removes our unfinished file.
        with contextlib.suppress(FileNotFoundError):
            unfinished.replace(file)
        leftovers = [*file.parent.glob(f"{file.name}-*")]
    except (OSError, RuntimeError) as error:
        loss = "resume from an older checkpoint" if file.exists() else "repeat that stage"
        warnings.warn(
            f"The job's progress could not be kept in '{file.parent}' "
            f"({summarise(error.__context__ or error)}). The job goes on, but would have to "
            f"{loss} if it were stopped.",
            stacklevel=2,
        )
    finally:
        for leftover in leftovers:
            with contextlib.suppress(OSError):
                leftover.unlink()
