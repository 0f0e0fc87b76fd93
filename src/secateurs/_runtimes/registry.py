"""Opening the runtime that a target names."""

from pkgutil import resolve_name

from secateurs._runtimes.profile import ProfileRuntime
from secateurs._runtimes.protocol import Runtime
from secateurs._runtimes.target import RUNTIMES, Target


def open_runtime(target: Target) -> Runtime:
    if target.profile is not None:
        return ProfileRuntime(target)
    return resolve_name(RUNTIMES[target.runtime])(target)
