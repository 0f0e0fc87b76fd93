"""The list, in plan.json, of the files that we wrote. A save replaces or removes only those."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from secateurs._store.folder import (
    ONNX,
    ONNX_DATA,
    PAGE,
    PLAN,
    PREPROCESSING,
    PROCESSOR,
    REPORT,
    WEIGHTS,
    is_result,
)

_KEY = "files"
_PREPROCESSING_KEYS = {"format", "kind", "classes", "image", "token_inputs", "processor"}
# What `save_pretrained` writes for a tokenizer or an image processor.
_PROCESSOR_FILES = (
    "added_tokens.json",
    "bpe.codes",
    "chat_template.*",
    "merges.txt",
    "*processor_config.json",
    "special_tokens_map.json",
    "tokenizer*",
    "*vocab*",
    "*.model",
    "*.spm",
)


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
    names = listed if isinstance(listed, list) else _files_of_version_0_1(folder)
    return {PLAN, WEIGHTS, *(name for name in names if _is_file_inside(folder, name))}


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove these files, and the subfolders that this leaves empty."""
    # Without a list, preprocessing.json shows that processor/ is ours, so it is removed last.
    for name in sorted(names, key=lambda name: name == PREPROCESSING):
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def _is_file_inside(folder: Path, name: Any) -> bool:
    """Return False for a path that leaves the folder, by `..` or through a symbolic link."""
    if not (isinstance(name, str) and (file := folder / name).is_file()):
        return False
    return file.is_relative_to(folder) and file.parent.resolve() == file.parent


def _files_of_version_0_1(folder: Path) -> list[str]:
    """Infer which files are ours in a folder that was saved without a list."""
    names = [REPORT, PAGE]
    if "There is no model.onnx." not in str(_json_object(folder / REPORT).get("notes")):
        names += [ONNX, ONNX_DATA]
    preprocessing = _json_object(folder / PREPROCESSING)
    if preprocessing.keys() >= _PREPROCESSING_KEYS:
        names.append(PREPROCESSING)
        for pattern in _PROCESSOR_FILES if preprocessing["processor"] else ():
            names += [f"{PROCESSOR}/{each.name}" for each in (folder / PROCESSOR).glob(pattern)]
    return names


def _json_object(file: Path) -> dict[str, Any]:
    """Read a JSON object. It is empty if the file is missing or damaged."""
    with suppress(OSError, RecursionError, ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    return {}
