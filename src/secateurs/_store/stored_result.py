"""A result that lies in a folder, and reads its weights only when they are asked for."""

import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from secateurs._data.devices import moved
from secateurs._data.scratch import Scratch
from secateurs._report.report import Report, figures_of
from secateurs._runtimes.protocol import Artifact
from secateurs._runtimes.stored import ModelInFile
from secateurs._store import folder, plan_file
from secateurs._store.file_list import require_whole
from secateurs._store.load import rebuilt
from secateurs._store.result import Result


@dataclass(frozen=True)
class Origin:
    """What the results of one search have in common, and their folders do not hold."""

    original: Artifact
    tokenizer: Any
    device: torch.device  # of the user's model
    scratch: Scratch | None  # held, so that the folders last as long as any result does


class StoredResult(Result):
    def __init__(self, path: Path, origin: Origin, report: Report | None = None) -> None:
        self._path, self._origin = path, origin
        self.report = report or Report(json.loads((path / folder.REPORT).read_bytes()))
        self.plan = plan_file.from_json((path / folder.PLAN).read_bytes())

    def __getattr__(self, name: str) -> Any:
        if "model" in vars(self) or name.startswith("__") or "_origin" not in vars(self):
            raise AttributeError(f"'Result' object has no attribute {name!r}")
        vars(self).update(vars(self._opened()))
        return getattr(self, name)

    def __repr__(self) -> str:
        return (
            f"Result({type(self._origin.original.model).__name__}, {self.plan!r})\n{self.report!r}"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredResult) and other._path == self._path

    def __hash__(self) -> int:
        return hash(self._path)

    def save(self, path: str | PathLike[str], **options: Any) -> None:
        Result.save(self if "model" in vars(self) else self._opened(), path, **options)

    def _opened(self) -> Result:
        require_whole(self._path)
        original, tokenizer = self._origin.original, self._origin.tokenizer
        if not isinstance(model := original.model, ModelInFile):
            model = rebuilt(self._path, model, plan_file.attached(model))
        moved(model, self._origin.device)
        used = figures_of(self.report).compression
        artifact = original.saved_in(self._path, model, used.quantization if used else None)
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer = type(tokenizer).from_pretrained(self._path / folder.PROCESSOR)
        return Result(model, self.plan, self.report, artifact, tokenizer)
