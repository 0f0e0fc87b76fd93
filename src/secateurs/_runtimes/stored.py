"""A generator that exists only as a runtime's file. Only its matrices are rewritten."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

from torch import Tensor, nn

from secateurs._data.scratch import Scratch
from secateurs._fit.weight_types import Rounded, WeightType
from secateurs._runtimes.generation import Generator, GeneratorRuntime, TokenSettings, decoding
from secateurs._runtimes.protocol import Artifact
from secateurs._runtimes.saving import Saved, SaveOptions, copy_files
from secateurs._runtimes.turns import Run
from secateurs._runtimes.workload import Workload

Parts = Callable[[str], Iterable[Rounded]]  # of a matrix, by its key, in the order of their rows


class ModelInFile(nn.Module):
    """Stands for a model whose weights PyTorch never holds."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.file = file


@dataclass(frozen=True)
class StoredMatrix:
    """A weight that the runtime only multiplies by or looks up. Experts follow each other in it."""

    experts: int  # 1 for a plain matrix
    rows: int  # of each
    columns: int
    type: WeightType  # in which the file has it, with only its name and its bits
    is_table: bool = False
    source: str | None = None  # If it multiplies: the key of the first matrix with the same input.
    used: int = 0  # the experts by which each token is multiplied

    @property
    def count(self) -> int:
        return self.experts * self.rows * self.columns


@dataclass(frozen=True)
class Product:
    """One use of a matrix. The tensors are the runtime's own memory, until the watcher returns."""

    key: str
    outputs: Tensor  # Changing them changes the model's predictions.
    inputs: Tensor | None = None  # None for a lookup
    experts: Tensor | None = None  # for each row of the inputs, unless all experts share those


class StoredWeights(Protocol):
    file: Path
    size: int
    parameters: int
    matrices: Mapping[str, StoredMatrix]

    def digest(self) -> str: ...

    def read(self, key: str, rows: slice | Tensor) -> Tensor:
        """Return these rows in float32."""

    def watched(self, keys: Collection[str], watch: Callable[[Product], object]) -> Generator:
        """Open the file so that `watch` sees each use of the matrices that are then in `keys`."""

    def sample(self, start: list[int], count: int, length: int) -> list[list[int]]:
        """Continue these tokens in `count` ways, by drawing from the model's predictions."""

    def write(self, types: Mapping[str, WeightType], parts: Parts, folder: Path) -> None: ...


class RewritingRuntime(GeneratorRuntime):
    def stored_weights(self, file: Path) -> StoredWeights:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredArtifact(Artifact):
    runtime: RewritingRuntime
    weights: StoredWeights  # the original's
    tokens: TokenSettings
    folder: Scratch | None = None  # The original is the user's own file.

    @property
    def file_name(self) -> str:
        return self.runtime.file_names[0]

    @property
    def file(self) -> Path:
        return self.folder.path / self.file_name if self.folder else self.weights.file

    @property
    def size(self) -> int:
        return self.file.stat().st_size if self.folder else self.weights.size

    @property
    def replaces_weights(self) -> bool:
        return True

    def generator(self) -> Generator:
        return self.runtime.generator(self.file, None)

    def runs(self, workload: Workload, at_its_best: bool = False) -> list[Run]:
        return decoding(self.generator, self.target, {})

    def with_weights(self, types: Mapping[str, WeightType], parts: Parts) -> Self:
        self.weights.write(types, parts, (folder := Scratch()).path)
        return replace(self, folder=folder)

    def save(self, folder: Path, options: SaveOptions) -> Saved:
        options.require_none()
        size = copy_files([(_whole := self._in_one_file()).file], folder)
        return Saved(size, [self.runtime.usage(self.model, self.tokens, folder)])

    def saved_in(self, folder: Path, model: nn.Module, precision: str | None) -> Self:
        copy_files([folder / self.file_name], (own := Scratch()).path)
        return replace(self, folder=own)

    def _in_one_file(self) -> Self:
        return self if self.folder else self.with_weights({}, lambda _: ())
