"""Finding the runtime that a target names, or that a file is for."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from secateurs._errors import SecateursError, option
from secateurs._runtimes.generation import GeneratorRuntime
from secateurs._runtimes.onnxruntime.profile import ProfileRuntime
from secateurs._runtimes.protocol import DeclaredInput, FileModule, ModuleRuntime, Runtime
from secateurs._runtimes.stored import RewritingRuntime
from secateurs._runtimes.target import GENERATING_RUNTIMES, NEW_TOKENS, RUNTIMES, Target


def open_runtime(target: Target) -> ModuleRuntime:
    if target.profile is not None:
        return ProfileRuntime(target)
    return resolve_name(RUNTIMES[target.runtime])(target)


def open_generating_runtime(target: Target) -> GeneratorRuntime:
    return resolve_name(GENERATING_RUNTIMES[target.runtime])(target)


def rewriting_runtime_of(file: Path) -> str | None:
    """Return the runtime that can shrink this file without a module."""
    owner = _owner(file, GENERATING_RUNTIMES)
    can_rewrite = owner and issubclass(resolve_name(GENERATING_RUNTIMES[owner]), RewritingRuntime)
    return owner if can_rewrite else None


def open_rewriting_runtime(file: Path, target: Target) -> RewritingRuntime:
    own = rewriting_runtime_of(file) or ""
    if target.runtime not in (own, Target.runtime):
        raise SecateursError(f"'{file}' runs only with {option('runtime', own)}.")
    return resolve_name(GENERATING_RUNTIMES[own])(replace(target, runtime=own))


def file_names() -> list[tuple[str, ...]]:
    """List each runtime's files in a result's folder."""
    classes: Iterable[Runtime] = map(
        resolve_name, (*GENERATING_RUNTIMES.values(), *RUNTIMES.values())
    )
    return [each.file_names for each in classes if each.file_names]


def deployed_file(folder: Path) -> Path | None:
    """Return the file that a runtime opens in a result's folder."""
    return next(filter(Path.is_file, (folder / names[0] for names in file_names())), None)


def default_target(models: Iterable[Any], given: Target | None = None) -> Target:
    """Unless a runtime is named, choose one that opens the files among these models."""
    if (given := given or Target()).runtime != Target.runtime:
        return given
    files = [x.file if isinstance(x, FileModule) else x for x in models]
    owners = {_owner(Path(x), RUNTIMES) for x in files if isinstance(x, str | PathLike)}
    return replace(
        given, runtime=min(filter(None, owners - {Target.runtime}), default=Target.runtime)
    )


def open_file(file: Path, target: Target | None = None) -> FileModule:
    """Open a file on the target, or by default on its own runtime."""
    own = default_target([file])
    target = target or own
    is_onnx = own.runtime == Target.runtime  # People give those any name.
    if own.runtime != target.runtime and not (is_onnx and open_runtime(target).runs_onnx):
        raise SecateursError(
            f"'{file}' is a file, which only {option('runtime', own.runtime)} can time."
        )
    return open_runtime(target).open(file)


def declared_inputs(file: Path) -> dict[str, DeclaredInput]:
    return resolve_name(RUNTIMES[default_target([file]).runtime]).declared_inputs(file)


def generating_target(models: Iterable[Any], target: Target | None) -> Target | None:
    """Return the target on which these models generate, or None if they are only to be called."""
    target = target or Target()
    for file in (Path(each) for each in models if isinstance(each, str | PathLike)):
        if own := _owner(file, GENERATING_RUNTIMES):
            return replace(target, runtime=own, new_tokens=target.new_tokens or NEW_TOKENS)
    return target if target.new_tokens else None


def _owner(file: Path, runtimes: dict[str, str]) -> str | None:
    return next((name for name, path in runtimes.items() if resolve_name(path).claims(file)), None)
