"""Finding, in a recording, where a model's input could be resized and what would have to follow."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.resize import PositionTable, Size
from secateurs._graph.trace.contractions import Convolution
from secateurs._graph.trace.nodes import Scope, Trace, Value

SHORTEST_SIDE = 8
_MOST_PREFIX_TOKENS = 8
_MOST_LATER_PLACES = 2


@dataclass(frozen=True)
class Place:
    """One input of one module, with the size of its last axes."""

    scope: Scope
    argument: int
    size: Size


@dataclass(frozen=True)
class Image:
    """The first map of positions that the model works on. It may have one, two or three axes."""

    value: Value
    size: Size
    patch: int  # the side of the patches into which it is cut, or 1


def find_image(analysis: Analysis) -> Image | None:
    trace = analysis.trace
    for site, *_ in analysis.layers.values():
        if isinstance(form := site.form, Convolution) and site.input in trace.varying:
            size = site.input.shape[-len(form.kernel) :]
            is_patchwise = tuple(form.stride) == tuple(form.kernel)
            patch = form.kernel[-1] if is_patchwise else 1
            if max(size) >= SHORTEST_SIDE and not _follows_lookup(trace, site.input):
                return Image(site.input, size, patch)
    # A transformer may cut its patches with a reshape.
    for value in trace.inputs:
        if value.ndim == 4 and value.dtype.is_floating_point:
            tables = position_tables(analysis, size := value.shape[2:])
            if tables:
                return Image(value, size, tables[0].patch)
    return None


def _follows_lookup(trace: Trace, value: Value) -> bool:
    """Whether it is computed from token ids, between which there is nothing to interpolate."""
    return any(
        node.name == "embedding" and node.outputs[0] in trace.varying
        for node in trace.nodes[: trace.makers[value].index + 1 if value in trace.makers else 0]
    )


def front_places(trace: Trace, image: Image) -> list[Place]:
    """List the modules that are given the whole image, the innermost first.

    The inner ones come after any check of the size, so that fewer integers have to follow.
    """
    places = []
    for scope in trace.users[image.value][0].scope.outwards():
        numbers = [n for n, each in enumerate(scope.inputs) if _is_map(trace, each, image.size)]
        if numbers and scope.parent and _runs_once(trace, scope):
            places.append(Place(scope, numbers[0], image.size))
    return places


def later_places(trace: Trace, image: Image) -> list[Place]:
    """List a module after each of the first downsamplings, which gets all that is still needed."""
    places: dict[Size, Place] = {}
    for scope in trace.scopes:
        if len(scope.inputs) != 1 or (value := scope.inputs[0]).ndim != len(image.size) + 2:
            continue
        size, maker = value.shape[2:], trace.makers.get(value)
        is_smaller = SHORTEST_SIDE <= max(size) < max(image.size) and size not in places
        follows_activation = maker and maker.name not in ("conv2d", "conv1d", "batch_norm")
        if is_smaller and follows_activation and _is_only_path(trace, scope):
            places[size] = Place(scope, 0, size)
    return [*places.values()][:_MOST_LATER_PLACES]


def _is_map(trace: Trace, value: Value, size: Size) -> bool:
    is_sized = value.shape[-len(size) :] == size and value.ndim > len(size)
    return is_sized and value in trace.varying and value.dtype.is_floating_point


def _runs_once(trace: Trace, scope: Scope) -> bool:
    return sum(each.path == scope.path and each.parent is not None for each in trace.scopes) == 1


def _is_only_path(trace: Trace, scope: Scope) -> bool:
    earlier = [*trace.inputs, *(v for node in trace.nodes[: scope.start] for v in node.outputs)]
    last_uses = (
        trace.users[v][-1].index for v in earlier if v in trace.varying and v in trace.users
    )
    late = [index for index in last_uses if index >= scope.start]
    return len(late) == 1 and late[0] < scope.end and _runs_once(trace, scope)


def position_tables(analysis: Analysis, size: Size) -> list[PositionTable]:
    """Find the weights that are added to the activations and have an entry for each patch."""
    if len(size) != 2:
        return []
    trace, common = analysis.trace, math.gcd(*size)
    patches = [n for n in range(1, common // 2 + 1) if common % n == 0]
    tables = {}
    for node in trace.nodes:
        if node.name == "add" and node.outputs[0] in trace.varying:
            constants = [each for each in node.inputs if each not in trace.varying]
            for weight in (each for value in constants for each in _weights_behind(trace, value)):
                found = (_as_table(trace.weights[weight], weight, size, each) for each in patches)
                if table := min(filter(None, found), key=lambda each: each.prefix, default=None):
                    tables[table.name] = table
    return [*tables.values()]


def _weights_behind(trace: Trace, value: Value) -> Iterator[Value]:
    if value in trace.weights:
        yield value
    elif node := trace.makers.get(value):
        for each in node.inputs:
            yield from _weights_behind(trace, each)


def _as_table(name: str, weight: Value, size: Size, patch: int) -> PositionTable | None:
    grid = tuple(n // patch for n in size)
    for axis in range(weight.ndim - 1):
        if weight.shape[axis : axis + 2] == grid:
            return PositionTable(name, axis, False, 0, patch)
    # The last axis of a table of floats holds its channels.
    axis = weight.ndim - (2 if weight.dtype.is_floating_point else 1)
    if axis >= 0 and 0 <= (prefix := weight.shape[axis] - math.prod(grid)) <= _MOST_PREFIX_TOKENS:
        return PositionTable(name, axis, True, prefix, patch)
    return None
