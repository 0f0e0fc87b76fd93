"""NumPy's files, with an array for a column."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import DataFile, Row

_BYTES_AT_ONCE = 2**20


def open_arrays(path: Path) -> DataFile:
    names = ["x"]
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    shapes = {}
    for name in names:
        with _opened(path, name) as stream:
            shapes[name] = _header(stream)[0]

    def read(columns: Sequence[str]) -> Iterator[Row]:
        if len({shapes[name][0] for name in columns}) > 1:
            lengths = ", ".join(f"'{name}' has {shapes[name][0]}" for name in columns)
            raise SecateursError(f"In '{path}', each array needs a row an example, but {lengths}.")
        arrays = [_rows(path, name) for name in columns]
        for number, cells in enumerate(zip(*arrays, strict=True)):
            yield f"'{path}', index {number}", list(cells)

    return DataFile(path, [name for name in names if shapes[name]], read, of_arrays=True)


@contextmanager
def _opened(path: Path, name: str) -> Iterator[IO[bytes]]:
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            yield member
    else:
        with path.open("rb") as file:
            yield file


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_first = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream)


def _rows(path: Path, name: str) -> Iterator[Any]:
    """In pieces, because `numpy.load` unpacks an archive's array whole."""
    with _opened(path, name) as stream:
        (count, *shape), by_column, dtype = _header(stream)
        if dtype.hasobject:
            raise SecateursError(
                f"The array '{name}' in '{path}' holds pickled objects, which could run code. "
                "Save it as numbers, or as text with .astype(str)."
            )
        if by_column:
            stream.seek(0)
            yield from npy.read_array(stream, allow_pickle=False)
            return
        each = dtype.itemsize * math.prod(shape)
        step = max(1, _BYTES_AT_ONCE // max(each, 1))
        for start in range(0, count, step):
            rows = min(step, count - start)
            if len(content := stream.read(rows * each)) < rows * each:
                raise SecateursError(f"'{path}' is cut short, within the array '{name}'.")
            piece = np.frombuffer(content, dtype).reshape(rows, *shape)
            # Copies, so that a row which is kept does not keep its piece.
            yield from (row.copy() for row in piece.astype(dtype.newbyteorder("="), copy=False))
