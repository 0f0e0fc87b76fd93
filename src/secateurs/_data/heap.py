"""Choosing when memory is collected, and giving it back to the system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_WORTH_TRIMMING_BYTES = 256e6  # Pages that were given back are slow to use again.
_held = 0  # the least that the process has held since the last trim


def trim_heap() -> None:
    """Release the heap's free pages, if the process has grown.

    Small lasting objects, such as a recording's, come to lie between large tensors. glibc keeps the
    gaps that those leave, which soon outweigh the model.
    """
    global _held
    if platform.libc_ver()[0] != "glibc":
        return
    if _resident() > _held + _WORTH_TRIMMING_BYTES:
        ctypes.CDLL(None).malloc_trim(0)
        _held = _resident()
    _held = min(_held, _resident())


@contextmanager
def without_collection() -> Iterator[None]:
    """Put off Python's garbage collection, which scans new imports and graphs many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _resident() -> int:
    return psutil.Process().memory_info().rss
