"""Setting this machine up to stand in for the one that a profile describes."""

import os
from dataclasses import replace

from secateurs._costs.latency import layer_kernels, model_digest
from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._errors import SecateursError
from secateurs._graph.analysis import Analysis
from secateurs._pipeline.methods import Methods
from secateurs._runtimes.onnxruntime.free_axes import resized
from secateurs._runtimes.profile import Profile, read_profile
from secateurs._runtimes.target import Target


def open_profile(target: Target, methods: Methods) -> Profile | None:
    if target.profile is None:
        return None
    profile = read_profile(target.profile)
    for name in ("int8", "int4"):
        if getattr(methods, name) and not any(name in kind for kind in profile.speedups):
            raise SecateursError(
                f"The profile has no times for {name}. Leave that out of methods, or make the "
                f"profile again from `secateurs probe --methods {name}`."
            )
    return profile


def standing_in(target: Target, profile: Profile) -> Target:
    like_there = profile.threads and min(profile.threads, os.cpu_count() or 1)
    portable = target.portable or profile.products_overflow
    return replace(target, threads=target.threads or like_there, portable=portable)


def shaped_like(call: Call, profile: Profile) -> Call:
    if [each.ndim for each in trees.tensors(call)] != [*map(len, profile.shapes)]:
        raise _another_model(call, profile)
    shapes = enumerate(profile.shapes)
    return resized(call, {(dim, (n,)): size for n, each in shapes for dim, size in enumerate(each)})


def require_same_model(analysis: Analysis, call: Call, profile: Profile) -> None:
    if model_digest(layer_kernels(analysis.plain_model, call)) != profile.model:
        raise _another_model(call, profile)


def _another_model(call: Call, profile: Profile) -> SecateursError:
    return SecateursError(
        f"The profile is of another model or of other inputs: it timed {profile.shapes}, "
        f"and here the inputs are {call.describe()}. Make it again with `secateurs probe`."
    )
