"""Opening the runtime that a target names."""

from pkgutil import resolve_name

from secateurs._errors import SecateursError
from secateurs._runtimes.profile import ProfileRuntime
from secateurs._runtimes.protocol import Runtime
from secateurs._runtimes.target import RUNTIMES, Target


def open_runtime(target: Target) -> Runtime:
    if target.new_tokens:
        raise SecateursError(
            "A target that generates, with new_tokens or llama.cpp, is for shrink, audit and "
            "measure."
        )
    if target.profile is not None:
        return ProfileRuntime(target)
    return resolve_name(RUNTIMES[target.runtime])(target)
