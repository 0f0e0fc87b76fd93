"""What an artifact is told when it saves itself, and what it answers."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from secateurs._data.calls import Call
from secateurs._errors import SecateursError, require_integer


@dataclass(frozen=True)
class Usage:
    """A section of the folder's README. `save` runs its code, if the packages are installed."""

    words: str
    code: str = ""  # It finds the files under the variable `folder`, which is a str.
    packages: tuple[str, ...] = ()  # to install, by their names on PyPI or npm
    examples: Sequence[Mapping[str, Any]] = ()  # the code's other variables, for each trial run
    language: str = "python"


@dataclass(frozen=True)
class SaveOptions:
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    opset: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    call: Call | None = None  # to export in place of the measured one

    def __post_init__(self) -> None:
        for option in ("input_names", "output_names"):
            names = getattr(self, option)
            is_list = isinstance(names, list | tuple)
            if not (names is None or (is_list and all(n and isinstance(n, str) for n in names))):
                raise SecateursError(f"{option} must be a list of names, but got {names!r}.")
        if self.opset is not None:
            require_integer("opset", self.opset, 1)
        if not isinstance(self.metadata, Mapping):
            raise SecateursError(f"metadata must be a mapping, but got {self.metadata!r}.")

    @property
    def changes_nothing(self) -> bool:
        return not (
            self.input_names or self.output_names or self.opset or self.metadata or self.call
        )

    def require_none(self) -> None:
        if not self.changes_nothing:
            raise SecateursError(
                "These files are finished for their runtime, so save them without options."
            )


@dataclass(frozen=True)
class FixedInputs:
    """The only form of inputs that a file takes, if that is not the model's own."""

    batch_size: int
    length: int | None  # of texts, whose ids are then int32
    has_channels_last: bool


@dataclass(frozen=True)
class Saved:
    size: int | None = None  # of the files that the target's runtime loads
    usage: Sequence[Usage] = ()
    notes: Sequence[str] = ()  # for the report
    # If the first usage is one call: the keys of its `inputs`, and the names of its `outputs`.
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    warnings: Sequence[str] = ()
    fixed: FixedInputs | None = None
    loading: Usage | None = None  # in place of the usual lines for `secateurs.load`


def copy_files(files: Iterable[Path], folder: Path) -> int:
    """Return the bytes that were copied."""
    return sum(Path(shutil.copyfile(each, folder / each.name)).stat().st_size for each in files)
