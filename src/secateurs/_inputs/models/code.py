"""Importing a function or class that the user names as file.py:name or package.module:name."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module, util
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from secateurs._errors import SecateursError, summarise


def named_callable(spec: str) -> Callable[..., Any]:
    source, _, name = spec.rpartition(":")
    with loading_errors(spec):
        module = _from_file(Path(source)) if source.endswith(".py") else _from_package(source)
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        found = None
    if not callable(found):
        raise SecateursError(f"'{source}' has no function or class '{name}'.")
    return found


@contextmanager
def loading_errors(spec: str) -> Iterator[None]:
    """Report an error in the user's code by its file and line, in place of a traceback."""
    try:
        yield
    except SecateursError:
        raise
    except Exception as error:
        file = Path(spec.rpartition(":")[0]).resolve()
        frames = traceback.extract_tb(error.__traceback__)
        line = next((f" at line {f.lineno}" for f in frames[::-1] if Path(f.filename) == file), "")
        raise SecateursError(f"'{spec}' could not be loaded{line} ({summarise(error)}).") from error


def _from_package(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return import_module(name)


def _from_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise SecateursError(f"There is no file '{file}'.")
    file = file.resolve()
    sys.path.insert(0, str(file.parent))  # as for a script, so that it can import files beside it
    name = f"{file.stem}_" if file.stem in sys.modules else file.stem
    spec = util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
