"""Readers for users' data files. Each opens a file as a table that is read one row at a time."""

from pathlib import Path

from secateurs._errors import SecateursError
from secateurs._inputs.files.arrays import open_arrays
from secateurs._inputs.files.delimited import open_delimited
from secateurs._inputs.files.excel import open_workbook
from secateurs._inputs.files.folders import open_folder
from secateurs._inputs.files.json_records import open_json
from secateurs._inputs.files.parquet import open_parquet
from secateurs._inputs.files.table import Table, reading
from secateurs._inputs.files.text import open_text

_TEXT_READERS = {
    ".csv": open_delimited,
    ".tsv": open_delimited,
    ".json": open_json,
    ".jsonl": open_json,
    ".ndjson": open_json,
    ".txt": open_text,
}
_READERS = {
    **_TEXT_READERS,
    **{f"{ending}.gz": reader for ending, reader in _TEXT_READERS.items()},
    ".xlsx": open_workbook,
    ".parquet": open_parquet,
    ".npz": open_arrays,
    ".npy": open_arrays,
}


def open_table(path: Path) -> Table:
    """Open a folder of images, or a data file with the reader for its ending."""
    with reading(path):
        if path.is_dir():
            return open_folder(path)
        if not path.exists():
            raise SecateursError(f"There is no file or folder '{path}'.")
        for ending, reader in _READERS.items():
            if path.name.lower().endswith(ending):
                return reader(path)
    raise SecateursError(
        f"'{path}' is neither a folder of images nor a file that ends in {', '.join(_READERS)}."
    )
