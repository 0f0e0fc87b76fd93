"""The list, in plan.json, of the files that we wrote. A save replaces or removes only those."""

import json
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from secateurs._errors import SecateursError
from secateurs._store.folder import PLAN, WEIGHTS
from secateurs._store.readme import README


def files_in(folder: Path) -> list[str]:
    """Return the relative path of every file under the folder."""
    files = (each for each in folder.rglob("*") if each.is_file())
    return sorted(each.relative_to(folder).as_posix() for each in files)


def write_file_list(staging: Path) -> None:
    """Add every file under `staging` to its plan.json. A folder without a plan gets no list."""
    if plan := _json_object(staging / PLAN):
        files = {name: staging / name for name in files_in(staging)}
        listing = {
            "files": [*files],
            "sizes": {name: file.stat().st_size for name, file in files.items() if name != PLAN},
            "readmes": {name: _digest(file) for name, file in files.items() if file.name == README},
        }
        text = json.dumps(plan | listing, separators=(",", ":"))
        (staging / PLAN).write_text(text + "\n", encoding="utf-8")


def listed_files(folder: Path) -> list[Any]:
    """Version 0.1 kept no list."""
    listed = _json_object(folder / PLAN).get("files")
    return listed if isinstance(listed, list) else [WEIGHTS]


def own_files(folder: Path) -> set[str]:
    """Return the relative paths of the files in this resolved folder that an earlier save wrote.

    A README that has been edited since is the user's.
    """
    if not (folder / PLAN).is_file():
        return set()
    plan = _json_object(folder / PLAN)
    names = (name for name in listed_files(folder) if _is_file_inside(folder, name))
    return {PLAN, *(name for name in names if not _is_edited(folder, name, plan))}


def damaged_file(folder: Path) -> Path | None:
    """Return a file of a saved result that is missing, or shorter than it was written."""
    if not (plan := _json_object(folder / PLAN)):
        return folder / PLAN
    for name, size in _entries(plan, "sizes").items():
        if not (file := folder / name).is_file():
            return file
        if file.stat().st_size < size and not _is_edited(folder, name, plan):
            return file
    return None


def require_whole(folder: Path) -> None:
    if file := damaged_file(folder):
        raise SecateursError(f"'{file}' is missing or damaged. Run explore again to remake it.")


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove these files, and the subfolders that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def _is_edited(folder: Path, name: str, plan: dict[str, Any]) -> bool:
    """Whether this is a README that may hold the user's work. Version 0.2 kept no checksum."""
    if Path(name).name != README:
        return False
    return _digest(folder / name) != _entries(plan, "readmes").get(name)


def _digest(file: Path) -> str:
    return sha256(file.read_bytes()).hexdigest()


def _entries(plan: dict[str, Any], key: str) -> dict[str, Any]:
    return plan[key] if isinstance(plan.get(key), dict) else {}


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
