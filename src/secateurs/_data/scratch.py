"""Temporary folders that live as long as an object does."""

import shutil
import tempfile
import weakref
from pathlib import Path


class Scratch:
    """Unlike `TemporaryDirectory`, it expects to be left to the garbage collector."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="secateurs-"))
        self.close = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
