"""Where a row is measured: the commit, the hardware and the packages."""

import os
import resource
import subprocess
import sys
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

    local = local_machine(Target())
    features = ", ".join(local.cpu_features)
    hardware = {"cpu": local.cpu, "features": features, "cores": os.cpu_count()}
    return hardware | {package: version(package) for package in _PACKAGES}


def peak_gb() -> float:
    """Return the most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
