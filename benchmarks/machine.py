"""Where a row is measured: the commit, the hardware and the packages."""

import os
import resource
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from benchmarks.store import ROOT

_PACKAGES = ("torch", "onnxruntime", "timm", "transformers")


def commit() -> str:
    """Return the checked-out commit, marked `-modified` if the code has uncommitted changes."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    changes = git("status", "--porcelain", "--", "src", "benchmarks/*.py")
    return git("rev-parse", "--short", "HEAD") + ("-modified" if changes else "")


def describe() -> dict:
    # Imported here, since rebuilding the tables must not need torch.
    from secateurs import Target
    from secateurs._runtimes.machine import local_machine

    local = local_machine(Target(runtime="torch", device="cuda:0"))
    features = ", ".join(local.cpu_features)
    hardware = {"cpu": local.cpu, "features": features, "cores": os.cpu_count()}
    hardware |= {"gpu": local.gpu} if local.gpu else {}
    return hardware | {package: version(package) for package in _PACKAGES}


def peak_gb() -> float:
    """Return the most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


@contextmanager
def watching_memory() -> Iterator[dict]:
    """Yield figures that gain the peak memory in the block, with and without mapped files' pages.

    The system takes those pages back when memory is short, so only the rest must fit.
    """
    import psutil

    figures, done = {"unmapped_gb": 0.0, "peak_gb": 0.0}, threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            now = psutil.Process().memory_info()
            unmapped = (now.rss - getattr(now, "shared", 0)) / 1e9
            figures["unmapped_gb"] = max(figures["unmapped_gb"], unmapped)
            figures["peak_gb"] = max(figures["peak_gb"], now.rss / 1e9)

    earlier_peak = peak_gb()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield figures
    finally:
        done.set()
        thread.join()
    if peak_gb() > earlier_peak:  # The system's own count is exact, where samples may miss a peak.
        figures["peak_gb"] = peak_gb()
