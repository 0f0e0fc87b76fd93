"""The finished stages of a long job on disk, so that the same job can resume."""

import contextlib
import dataclasses
import os
import tempfile
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.isolation import isolated
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError, summarise
from secateurs._progress import Progress
from secateurs._store.fingerprint import fingerprint

T = TypeVar("T")

STAGE_FILES = "secateurs-*.stage*"  # the finished ones, and what a killed run was writing


@dataclasses.dataclass(frozen=True)
class Workdir:
    folder: Path | None
    key: str
    progress: Progress

    def remember(
        self,
        stage: str,
        compute: Callable[[], T],
        pack: Callable[[T], dict],
        unpack: Callable[[dict], T],
    ) -> T:
        """What `compute` gives, or gave in an earlier run of the same job.

        `pack` returns tensors, numbers, strings and None, nested in dicts, lists and tuples.
        """
        if self.folder is None:
            return compute()
        file = self.folder / f"secateurs-{self.key}-{stage}.stage"
        if (stored := _read(file)) is not None:
            self.progress.say(f"Resuming: the stage '{stage}' is done")
            value = unpack(stored["value"])
            # The later stages then draw the same numbers as in a run that was never stopped.
            torch.set_rng_state(stored["random"].clone())
            return value
        value = compute()
        packed = trees.mapped(lambda number: number.item(), pack(value), np.generic)
        _write(file, {"value": packed, "random": torch.get_rng_state()})
        return value


def open_workdir(
    path: str | PathLike[str] | None,
    model: nn.Module,
    batches: Iterable[Batch],
    settings: dict,
    progress: Progress | None = None,
) -> Workdir:
    progress = progress or Progress(shown=False)
    if path is None:
        return Workdir(None, "", progress)
    if not isinstance(path, str | PathLike):
        raise SecateursError(f"workdir must be the path of a folder, but got {path!r}.")
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise SecateursError(f"The workdir '{path}' cannot be written: {error}") from error
    return Workdir(Path(path), fingerprint(_job(model, batches, settings)), progress)


def _job(model: nn.Module, batches: Iterable[Batch], settings: dict) -> Iterator[Any]:
    yield version("secateurs"), torch.__version__, model, settings
    for number, batch in enumerate(batches):
        yield batch
        if number == 0:
            # An edit to the model's code shows in nothing else.
            with isolated():
                outputs = batch.call.outputs(throwaway(model))
            yield outputs


def _read(file: Path) -> dict | None:
    """None unless the file is there and whole."""
    # Each reader has errors of its own for a torn file.
    with contextlib.suppress(Exception):
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                return None
        stored = torch.load(file, weights_only=True, mmap=True)
        return {key: stored[key] for key in ("value", "random")}
    return None


def _write(file: Path, content: dict) -> None:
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
