"""Work in progress on disk: there whole, or not at all."""

import contextlib
import os
import uuid
import warnings
import zipfile
from pathlib import Path

import torch

from secateurs._errors import summarise


def read_stage(file: Path) -> dict | None:
    """None unless the file is there and whole."""
    # Each reader has errors of its own for a torn file.
    with contextlib.suppress(Exception):
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                return None
        return dict(torch.load(file, weights_only=True, mmap=True))
    return None


def write_stage(file: Path, content: dict) -> None:
    unfinished = file.with_name(f"{file.name}-{uuid.uuid4().hex}")
    try:
        with unfinished.open("wb") as stream:
            torch.save(content, stream)
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.replace(file)
    except (OSError, RuntimeError) as error:
        if not file.exists():  # as it does once another run has finished this stage
            warnings.warn(
                f"A finished stage could not be kept in '{file.parent}' "
                f"({summarise(error.__context__ or error)}). The job goes on, but would have to "
                "repeat that stage if it were stopped.",
                stacklevel=2,
            )
    finally:
        for leftover in file.parent.glob(f"{file.name}-*") if file.exists() else [unfinished]:
            with contextlib.suppress(OSError):
                leftover.unlink()
