"""The acceptance models, which live outside the repository."""

import importlib
import os
import sys
from pathlib import Path

import pytest


def shared_cases(name):
    folder = Path(os.environ.get("SECATEURS_SHARED", ""), "cases")
    if not (folder / f"{name}.py").is_file():
        pytest.skip(
            f"needs cases/{name}.py in the folder that SECATEURS_SHARED names",
            allow_module_level=True,
        )
    sys.dont_write_bytecode = True
    sys.path.append(str(folder))
    return importlib.import_module(name)
