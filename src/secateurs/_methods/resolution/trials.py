"""Finding by trial what a model needs in order to run at a smaller size."""

import math
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.isolation import quiet, seeded
from secateurs._data.models import throwaway
from secateurs._errors import summarise
from secateurs._fit.precision import quick_exact_products
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.integers import Integer, Integers
from secateurs._graph.surgery.resize import Resize, Size
from secateurs._methods.measured import reduced
from secateurs._methods.resolution.places import SHORTEST_SIDE, Image, Place, position_tables

_USUAL_UNIT, _FEWEST_SIZES, _MOST_SIZES = 8, 16, 32  # the pixels between sizes, and their number
_SMALLEST_SHARE = 0.3  # of the side
_USUAL_STRIDE = 32
# Integers that may equal a side by chance, as in a ViT that is 384 wide and takes 384 pixels.
_OTHER_SIZES = re.compile("hidden|embed|head|chan|feature|class|depth|layer|mlp|patch_size|^dim$")
_MOST_ROUNDS = 4  # of changing integers


class UnsuitableSizeError(Exception):
    """The model does not run at this size, or its outputs cannot get their shapes back."""


def smaller_sizes(size: Size, patch: int) -> list[Size]:
    """List sizes of about the same proportions, the largest first. Short axes stay whole."""
    longest, unit = max(size), patch
    while longest / unit > min(_MOST_SIZES, max(_FEWEST_SIZES, longest / _USUAL_UNIT)):
        unit *= 2
    sides = range((longest - 1) // unit * unit, int(_SMALLEST_SHARE * longest), -unit)

    def scaled(length: int, side: int) -> int:
        if length < max(SHORTEST_SIDE, longest / 4):
            return length
        return min(length, max(1, round(length * side / longest / unit)) * unit)

    return [tuple(scaled(length, side) for length in size) for side in sides]


def working_resize(analysis: Analysis, image: Image, place: Place, size: Size) -> Resize:
    """Return the resize with the least changes under which the model runs."""
    steps = tuple(math.gcd(n, math.lcm(_USUAL_STRIDE, image.patch)) for n in size)
    *_, outer, _ = place.scope.outwards()
    plain = Resize(place.scope.path, place.argument, place.size, size, steps, outer=outer.path)
    tables = tuple(position_tables(analysis, place.size))
    choices = [plain]
    if tables and all(n % table.patch == 0 for table in tables for n in size):
        choices.append(replace(plain, tables=tables))
    shapes = [value.shape for value in outer.outputs]
    for resize in choices:
        try:
            return _with_outputs(analysis, _with_integers(analysis, resize, image), shapes)
        except UnsuitableSizeError:
            if resize is choices[-1]:
                raise
    raise AssertionError


def as_input_resize(original: nn.Module, resize: Resize, call: Call) -> Resize | None:
    """Return a resize of one of the model's own inputs, if that gives the same outputs."""

    def outputs(each: Resize) -> list[Tensor]:
        each.apply(model := throwaway(original))
        with quiet(), seeded(0):
            return call.outputs(model)

    if resize.outputs or resize.takes_one_size or call.forward:
        return None
    for number, tensor in enumerate(trees.tensors(call)):
        if tensor.shape[2:] == resize.before:
            moved = replace(resize, module="", argument=number)
            with suppress(Exception):  # The user's code may refuse a size in any way.
                if all(map(close, outputs(moved), outputs(resize))):
                    return moved
    return None


def _with_integers(analysis: Analysis, resize: Resize, image: Image) -> Resize:
    """Change the integers that state the old size, in the modules where the call fails."""
    for _ in range(_MOST_ROUNDS):
        model = reduced(analysis, resize)
        try:
            _outputs(analysis, model)
        except Exception as error:
            changes = (_changes(model, each, resize, image) for each in _failing(error))
            if not (found := next(filter(None, changes), None)):
                raise UnsuitableSizeError(
                    f"it fails on a smaller input ({summarise(error)})."
                ) from None
            resize = replace(resize, integers={**resize.integers, **found})
        else:
            return resize
    raise UnsuitableSizeError("too many of its modules insist on the size.")


def _failing(error: Exception) -> Iterator[type]:
    """Yield the classes of the modules that were running, the innermost first."""
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield type(module)


def _changes(model: nn.Module, kind: type, resize: Resize, image: Image) -> dict[str, int]:
    if kind.__module__.startswith("torch.nn"):  # Their integers are widths.
        return {}
    paths = [path for path, module in model.named_modules() if type(module) is kind]
    integers = [each for path in paths for each in Integers(model).of(path)]
    integers = [each for each in integers if not _OTHER_SIZES.search(each.name)]
    found = {each.address: _following(each, resize, image) for each in integers}
    return {key: new for key, new in found.items() if new and key not in resize.integers}


def _following(integer: Integer, resize: Resize, image: Image) -> int | None:
    """Return the new value of a side in pixels or in patches, or of a count of patches."""
    patch = resize.tables[0].patch if resize.tables else image.patch
    old, new = ([n // patch for n in size] for size in (resize.before, resize.after))
    index = integer.address.rpartition(".")[2]
    axis = int(index) % len(old) if integer.sequence else 0
    prefix = max((table.prefix for table in resize.tables), default=0)
    return {
        math.prod(old) + prefix: math.prod(new) + prefix,
        math.prod(old): math.prod(new),
        old[axis]: new[axis],
        resize.before[axis]: resize.after[axis],
    }.get(integer.value)


def _with_outputs(analysis: Analysis, resize: Resize, shapes: list[Size]) -> Resize:
    """Resize the dense outputs back. `shapes` are those of the outermost module's outputs."""
    expected, axes = [value.shape for value in analysis.trace.outputs], len(resize.before)
    model, inner = reduced(analysis, resize), list[Tensor]()
    model.get_submodule(resize.outer).register_forward_hook(
        lambda _, __, output: inner.extend(trees.tensors(output))
    )
    if _outputs(analysis, model) == expected:
        return resize
    resized = [old != new for old, new in zip(resize.before, resize.after, strict=True)]
    dense = {
        number: old[-axes:]
        for number, (old, new) in enumerate(zip(shapes, inner, strict=False))
        if axes < len(old) == new.ndim <= axes + 2
        and [a != b for a, b in zip(old, new.shape, strict=True)]
        == [False] * (len(old) - axes) + resized
    }
    resize = replace(resize, outputs=dense)
    if not dense or _outputs(analysis, reduced(analysis, resize)) != expected:
        raise UnsuitableSizeError(
            "on a smaller input its outputs change their shapes, and are not maps that could be "
            "resized back."
        )
    return resize


def _outputs(analysis: Analysis, model: nn.Module) -> list[Size]:
    with quiet(), seeded(0), quick_exact_products(model):
        return [tuple(each.shape) for each in analysis.call.outputs(model)]
