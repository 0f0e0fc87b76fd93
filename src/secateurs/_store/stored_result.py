"""A result that lies in a folder, and reads its weights only when they are asked for."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from secateurs._data.calls import Call
from secateurs._data.scratch import Scratch
from secateurs._report.report import Report
from secateurs._runtimes.onnxruntime.export import Export
from secateurs._runtimes.openvino.session import FILE_NAME as OPENVINO
from secateurs._runtimes.openvino.session import WEIGHTS_NAME
from secateurs._store import folder, plan_file
from secateurs._store.load import rebuilt
from secateurs._store.result import Result


@dataclass(frozen=True)
class Origin:
    """What the results of one search have in common, and their folders do not hold."""

    original: nn.Module
    call: Call
    exported: Export | None  # the original's
    tokenizer: Any
    place: Callable[[nn.Module], object]  # moves a model to the user's device, in place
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
        return f"Result({type(self._origin.original).__name__}, {self.plan!r})\n{self.report!r}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredResult) and other._path == self._path

    def __hash__(self) -> int:
        return hash(self._path)

    def save(self, path: str | PathLike[str], **options: Any) -> None:
        Result.save(self if "model" in vars(self) else self._opened(), path, **options)

    def _opened(self) -> Result:
        origin, exported = self._origin, None
        origin.place(
            model := rebuilt(self._path, origin.original, plan_file.attached(origin.original))
        )
        if origin.exported and (self._path / folder.ONNX).is_file():
            exported = replace(origin.exported, folder=Scratch())
            for file in self._path.glob(f"{folder.ONNX}*"):
                shutil.copyfile(file, exported.folder.path / file.name)
        tokenizer = origin.tokenizer
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer = type(tokenizer).from_pretrained(self._path / folder.PROCESSOR)
        result = Result(model, self.plan, self.report, origin.call, exported, tokenizer)
        if (self._path / OPENVINO).is_file():
            result._runtime_files = Scratch()
            for name in (OPENVINO, WEIGHTS_NAME):
                shutil.copyfile(self._path / name, result._runtime_files.path / name)
        return result
