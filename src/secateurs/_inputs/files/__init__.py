"""Users' data files, each as a table that is read a row at a time."""

from pathlib import Path

from secateurs._errors import SecateursError
from secateurs._inputs.files.arrays import open_arrays
from secateurs._inputs.files.delimited import open_delimited
from secateurs._inputs.files.records import open_folder, open_json_lines, open_parquet, open_text
from secateurs._inputs.files.table import DataFile, reading

_OF_LINES = {
    ".csv": open_delimited,
    ".tsv": open_delimited,
    ".jsonl": open_json_lines,
    ".ndjson": open_json_lines,
    ".txt": open_text,
}
_OPENERS = {
    **_OF_LINES,
    **{f"{ending}.gz": opener for ending, opener in _OF_LINES.items()},
    ".parquet": open_parquet,
    ".npz": open_arrays,
    ".npy": open_arrays,
}


def open_table(path: Path) -> DataFile:
    with reading(path):
        if path.is_dir():
            return open_folder(path)
        if not path.exists():
            raise SecateursError(f"There is no file or folder '{path}'.")
        for ending, opener in _OPENERS.items():
            if path.name.lower().endswith(ending):
                return opener(path)
    raise SecateursError(
        f"'{path}' is neither a folder of images nor a file that ends in {', '.join(_OPENERS)}."
    )
