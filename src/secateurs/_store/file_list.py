"""The list, in plan.json, of the files that we wrote. A save replaces or removes only those."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from secateurs._store.folder import (
    PLAN,
    WEIGHTS,
    is_result,
)

_KEY = "files"


def files_in(folder: Path) -> list[str]:
    """Return the relative path of every file under the folder."""
    files = (each for each in folder.rglob("*") if each.is_file())
    return sorted(each.relative_to(folder).as_posix() for each in files)


def write_file_list(staging: Path) -> None:
    """Add every file under `staging` to its plan.json. A folder without a plan gets no list."""
    if plan := _json_object(staging / PLAN):
        text = json.dumps(plan | {_KEY: files_in(staging)}, separators=(",", ":"))
        (staging / PLAN).write_text(text + "\n", encoding="utf-8")


def own_files(folder: Path) -> set[str]:
    """Return the relative paths of the files in this resolved folder that an earlier save wrote."""
    if not is_result(folder):
        return set()
    listed = _json_object(folder / PLAN).get(_KEY)
    names = listed if isinstance(listed, list) else []
    return {PLAN, WEIGHTS, *(name for name in names if _is_file_inside(folder, name))}


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove these files, and the subfolders that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def _is_file_inside(folder: Path, name: Any) -> bool:
    """Return False for a path that leaves the folder, by `..` or through a symbolic link."""
    if not (isinstance(name, str) and (file := folder / name).is_file()):
        return False
    return file.is_relative_to(folder) and file.parent.resolve() == file.parent


def _json_object(file: Path) -> dict[str, Any]:
    """Read a JSON object. It is empty if the file is missing or damaged."""
    with suppress(OSError, RecursionError, ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    return {}
