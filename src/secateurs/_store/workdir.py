"""The finished stages of a long job on disk, so that the same job can resume."""

import dataclasses
import tempfile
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
from secateurs._data.fingerprint import fingerprint
from secateurs._data.isolation import isolated
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError
from secateurs._progress import Progress
from secateurs._store.stage_file import read_stage, write_stage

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
        """Return what `compute` gives, or what it gave in an earlier run of the same job.

        `pack` returns tensors, numbers, strings and None, nested in dicts, lists and tuples.
        """
        if self.folder is None:
            return compute()
        file = self.folder / f"secateurs-{self.key}-{stage}.stage"
        if (stored := read_stage(file)) is not None:
            self.progress.say(f"Resuming: the stage '{stage}' is done")
            value = unpack(stored["value"])
            # The later stages then draw the same numbers as in a run that was never stopped.
            torch.set_rng_state(stored["random"].clone())
            return value
        value = compute()
        packed = trees.mapped(lambda number: number.item(), pack(value), np.generic)
        write_stage(file, {"value": packed, "random": torch.get_rng_state()})
        return value


def open_workdir(
    path: str | PathLike[str] | None,
    model: nn.Module,
    batches: Iterable[Batch],
    settings: dict,
    progress: Progress | None = None,
) -> Workdir:
    progress = progress or Progress(shown=False)
    if (folder := writable_folder(path)) is None:
        return Workdir(None, "", progress)
    return Workdir(folder, job_key(model, batches, settings), progress)


def job_key(model: nn.Module, batches: Iterable[Batch], settings: dict) -> str:
    return fingerprint(_job(model, batches, settings))


def writable_folder(path: str | PathLike[str] | None) -> Path | None:
    if path is None:
        return None
    if not isinstance(path, str | PathLike):
        raise SecateursError(f"workdir must be the path of a folder, but got {path!r}.")
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise SecateursError(f"The workdir '{path}' cannot be written: {error}") from error
    return Path(path)


def _job(model: nn.Module, batches: Iterable[Batch], settings: dict) -> Iterator[Any]:
    yield version("secateurs"), torch.__version__, model, settings
    for number, batch in enumerate(batches):
        yield batch
        if number == 0:
            # An edit to the model's code shows in nothing else.
            with isolated():
                outputs = batch.call.outputs(throwaway(model))
            yield outputs
