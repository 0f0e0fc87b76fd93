"""Folders of images, loose or in one subfolder for each class."""

import os
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import IMAGE_ENDINGS, Row, Table, listed

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}


def open_folder(path: Path) -> Table:
    """Open a folder of images. An image's label is the top-level subfolder that holds it."""
    files, bad_links = _walk(path)
    images = [file for file in files if file.suffix.lower() in IMAGE_ENDINGS]
    if not images:
        raise SecateursError(f"'{path}' holds no images that end in {', '.join(IMAGE_ENDINGS)}.")
    classes = sorted({file.parts[0] for file in images if len(file.parts) > 1})
    if classes and _SPLITS.issuperset(name.lower() for name in classes):
        raise SecateursError(f"'{path}' holds the splits {listed(classes)}. Name one of them.")
    others = [file for file in files if file.suffix.lower() not in IMAGE_ENDINGS]
    _warn_of_skipped(path, len(images), others, bad_links)

    def read(columns: Sequence[str]) -> Iterator[Row]:
        for file in images:
            cells = {"image": path / file, "label": file.parts[0] if file.parent.parts else None}
            yield f"'{path / file}'", [cells[name] for name in columns]

    return Table(path, ["image", "label"] if classes else ["image"], read)


def _walk(root: Path) -> tuple[list[Path], list[Path]]:
    """List each file under `root` once, and the links that are broken or lead to nothing new.

    Links are followed last, so that a file which is also there by itself keeps its own label.
    """
    # A link back up must bring in neither this folder again nor its siblings.
    seen = set(root.resolve().parents)
    links = deque([Path()])  # the root is followed like one
    files, bad_links = [], []

    def add(relative: Path, real: Path, is_folder: bool) -> None:
        seen.add(real)
        if not is_folder:
            files.append(relative)
            return
        for entry in sorted(os.scandir(real), key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
                continue
            if entry.is_symlink():
                links.append(relative / entry.name)
            elif (child := real / entry.name) not in seen:
                add(relative / entry.name, child, entry.is_dir())

    while links:
        link = links.popleft()
        target = Path(os.path.realpath(root / link))
        if target in seen or not target.exists():
            bad_links.append(link)
        else:
            add(link, target, target.is_dir())
    return sorted(files, key=lambda file: (file.parent.parts, file.name)), bad_links


def _warn_of_skipped(path: Path, images: int, others: list[Path], bad_links: list[Path]) -> None:
    skipped = []
    if others:
        endings = Counter(file.suffix.lower() or "without an ending" for file in others)
        counts = ", ".join(f"{count:,} {ending}" for ending, count in endings.most_common(6))
        skipped.append(f"{_counted(len(others), 'file')} of other types ({counts})")
    if bad_links:
        names = listed(bad_links, 3)
        skipped.append(f"{_counted(len(bad_links), 'broken or repeating link')} ({names})")
    if skipped:
        warnings.warn(
            f"'{path}' has {_counted(images, 'image')}. Skipped {' and '.join(skipped)}.",
            stacklevel=2,
        )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
