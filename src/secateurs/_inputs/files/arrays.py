"""NumPy's .npy and .npz files. Each array is a column."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from itertools import cycle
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
        counts = {name: shapes[name][0] for name in columns if shapes[name]}
        if len({*counts.values()}) > 1:
            lengths = ", ".join(f"'{name}' has {count}" for name, count in counts.items())
            raise SecateursError(
                f"In '{path}', each array needs one row for each example, but {lengths}."
            )
        arrays = [_rows(files[name], path, name) for name in columns]
        arrays = [x if n in counts else cycle(x) for n, x in zip(columns, arrays, strict=True)]
        for number, *cells in zip(range(max(counts.values(), default=0)), *arrays, strict=False):
            yield f"'{path}', index {number}", cells

    scalars = [name for name in files if not shapes[name]]
    return Table(path, [x for x in files if shapes[x]], read, of_arrays=True, scalars=scalars)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_version_1 = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)


def _rows(file: Path | zipfile.Path, path: Path, name: str) -> Iterator[Any]:
    """Yield an array's rows from chunks, since `numpy.load` would unpack all of it at once."""
    with file.open("rb") as stream:
        lengths, fortran_order, dtype = _header(stream)
        count, *shape = lengths or [1]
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
