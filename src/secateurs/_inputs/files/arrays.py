"""NumPy's .npy and .npz files. Each array is a column."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import Row, Table

_BYTES_AT_ONCE = 2**20


def open_arrays(path: Path) -> Table:
    files: dict[str, Path | zipfile.Path] = {"x": path}
    if path.suffix.lower() == ".npz":
        archive = zipfile.ZipFile(path)
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        files = {name.removesuffix(".npy"): zipfile.Path(archive, name) for name in members}
    shapes = {}
    for name, file in files.items():
        with file.open("rb") as stream:
            shapes[name] = _header(stream)[0]

    def read(columns: Sequence[str]) -> Iterator[Row]:
        if len({shapes[name][0] for name in columns}) > 1:
            lengths = ", ".join(f"'{name}' has {shapes[name][0]}" for name in columns)
            raise SecateursError(
                f"In '{path}', each array needs one row for each example, but {lengths}."
            )
        arrays = [_rows(files[name], path, name) for name in columns]
        for number, cells in enumerate(zip(*arrays, strict=True)):
            yield f"'{path}', index {number}", list(cells)

    return Table(path, [name for name in files if shapes[name]], read, of_arrays=True)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_version_1 = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)


def _rows(file: Path | zipfile.Path, path: Path, name: str) -> Iterator[Any]:
    """Yield an array's rows from chunks, since `numpy.load` would unpack all of it at once."""
    with file.open("rb") as stream:
        (count, *shape), fortran_order, dtype = _header(stream)
        if dtype.hasobject:
            raise SecateursError(
                f"The array '{name}' in '{path}' holds pickled objects, which could run code. "
                "Save it as numbers, or as text with .astype(str)."
            )
        if fortran_order:
            stream.seek(0)
            yield from npy.read_array(stream, allow_pickle=False)
            return
        row_bytes = dtype.itemsize * math.prod(shape)
        step = max(1, _BYTES_AT_ONCE // max(row_bytes, 1))
        for start in range(0, count, step):
            rows = min(step, count - start)
            if len(content := stream.read(rows * row_bytes)) < rows * row_bytes:
                raise SecateursError(f"'{path}' is truncated within the array '{name}'.")
            chunk = np.frombuffer(content, dtype).reshape(rows, *shape)
            # Each row is copied, so that keeping it does not keep the whole chunk in memory.
            yield from (row.copy() for row in chunk.astype(dtype.newbyteorder("="), copy=False))
