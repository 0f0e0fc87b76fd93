"""Replacing the result in a folder, so that a killed save leaves the old or the new one complete.

The folder itself is never moved: it may be a mount point, or hold a file that the user has open.
The new files are written to a hidden staging folder. Renaming that to `PENDING` commits the save,
and `load` reads from there until every file has been linked into its place.
"""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

from filelock import FileLock

from secateurs._runtimes.registry import file_names
from secateurs._store.file_list import files_in, own_files, remove_files, write_file_list
from secateurs._store.folder import (
    HIDDEN_PREFIX,
    PAGE,
    PENDING,
    PLAN,
    PREPROCESSING,
    PROCESSOR,
    REPORT,
    current,
    hidden_path,
    require_replaceable,
)
from secateurs._store.locks import locked

# The entries of one group refer to each other, so they must stay in one folder.
_GROUPS = (*file_names(), (PREPROCESSING, PROCESSOR))
_SUBFOLDER = "from-secateurs"  # for our files whose names the user's files have taken


@contextmanager
def replacing(
    folder: Path, overwrite: bool = True, warn: Callable[[str], None] = lambda _: None
) -> Iterator[Path]:
    """Yield an empty folder to fill. Its files replace ours in `folder` only if all goes well.

    `warn` gets a message for each file of the user's that has one of our names.
    """
    require_replaceable(folder, overwrite)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    _clean_up_killed_saves(folder)
    prefix = hidden_path(folder, "saving-")
    with (
        tempfile.TemporaryDirectory(prefix=prefix.name, dir=prefix.parent) as scratch,
        FileLock(Path(scratch, "lock")),
    ):
        Path(scratch, "locked").touch()
        (staging := Path(scratch, "new")).mkdir()
        yield staging
        write_file_list(staging)
        _flush(staging, files_in(staging))
        if not folder.exists() and _renamed(staging, folder):
            return
        with locked(hidden_path(folder, "lock")):
            require_replaceable(folder, overwrite)  # another run may have saved in the meantime
            _install_pending(folder, Path(scratch))
            if (staging / PLAN).exists():
                _avoid_users_files(staging, folder, warn)
            staging.rename(folder / PENDING)
            _install_pending(folder, Path(scratch))


def _renamed(staging: Path, folder: Path) -> bool:
    """Create the folder in one step. Return False if another process has just created it."""
    try:
        staging.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        return False
    return True


def _flush(staging: Path, names: list[str]) -> None:
    for name in names:
        with (staging / name).open("r+b") as file:
            os.fsync(file.fileno())


def _clean_up_killed_saves(folder: Path) -> None:
    if not folder.exists() and (moved_aside := current(folder)) != folder:
        moved_aside.rename(folder)
    beside = folder.parent.glob(f".{escape(folder.name)}.saving-*")
    for scratch in [*beside, *folder.glob(f"{HIDDEN_PREFIX}saving-*")]:
        # A save that still runs holds its lock before it writes anything else.
        with suppress(OSError):
            if any(each.name != "lock" for each in scratch.iterdir()):
                with FileLock(scratch / "lock", timeout=0):
                    pass  # released first, because Windows cannot remove an open file
                shutil.rmtree(scratch)


def _avoid_users_files(staging: Path, folder: Path, warn: Callable[[str], None]) -> None:
    """Move our new files to a subfolder where the user's files have their names."""
    ours, new = own_files(folder), files_in(staging)

    def is_users(entry: str) -> bool:
        if not os.path.lexists(folder / entry):
            return False
        if not any(Path(name).is_relative_to(entry) for name in ours):
            return True
        inside = (name for name in new if Path(name).is_relative_to(entry))
        return any(name not in ours and os.path.lexists(folder / name) for name in inside)

    def is_free(subfolder: str) -> bool:
        inside = {f"{subfolder}/{name}" for name in files_in(folder / subfolder)}
        return inside <= ours and not (folder / subfolder).is_file()

    numbered = (f"{_SUBFOLDER}-{number}" for number in itertools.count(2))
    subfolder = next(filter(is_free, itertools.chain([_SUBFOLDER], numbered)))
    # A file of the user's in place of one that we did not write this time could mislead as well.
    entries = {*(each.name for each in staging.iterdir()), REPORT, PAGE, *(x[0] for x in _GROUPS)}
    groups = {next((each for each in _GROUPS if name in each), (name,)) for name in entries}
    for group in sorted(groups):
        users = [entry for entry in group if is_users(entry)]
        written = [entry for entry in group if (staging / entry).exists()]
        displaced = written if set(users) & set(written) else []
        for entry in displaced:
            (staging / subfolder).mkdir(exist_ok=True)
            (staging / entry).rename(staging / subfolder / entry)
        for entry in users:
            warn(
                f"'{folder / entry}' was not written by secateurs or may have been edited, so it "
                "stays, although it may not describe this result."
                + (f" The result's own is in '{folder / subfolder}'." if entry in displaced else "")
            )
    write_file_list(staging)
    _flush(staging, [PLAN])


def _install_pending(folder: Path, scratch: Path) -> None:
    """Put a committed save's files in place. If this is interrupted, it can be run again."""
    if not (pending := folder / PENDING).is_dir():
        return
    new = files_in(pending)
    remove_files(folder, own_files(folder).difference(new))
    # The old plan.json says which files are ours, so it is replaced last.
    for name in sorted(new, key=lambda name: name == PLAN):
        link = scratch / "link"
        try:
            link.hardlink_to(pending / name)
        except OSError:  # FAT and many network file systems have no hard links
            shutil.copyfile(pending / name, link)
            _flush(scratch, [link.name])
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        link.replace(folder / name)
        link.unlink(missing_ok=True)  # a rename does nothing if both names are of one file
    shutil.rmtree(pending.rename(scratch / "installed"))
