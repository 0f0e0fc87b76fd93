"""The acceptance models, which live outside the repository."""

import importlib
import os
import sys
from pathlib import Path

import pytest


def shared_file(name):
    if not (file := Path(os.environ.get("SECATEURS_SHARED", ""), name)).is_file():
        reason = f"needs {name} in the folder that SECATEURS_SHARED names"
        pytest.skip(reason, allow_module_level=True)
    return file


def shared_cases(name):
    folder = shared_file(f"cases/{name}.py").parent
    sys.dont_write_bytecode = True
    sys.path.append(str(folder))
    return importlib.import_module(name)
