"""Describing a cut Hugging Face model in its config, so that `from_pretrained` can open it.

No config class is known in advance. What a field does is found by doubling it and building the
model on the meta device. An edit is accepted only if the rebuilt model runs the same operators.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.isolation import quiet
from secateurs._data.models import throwaway
from secateurs._graph.surgery.integers import entries_within, set_integer
from secateurs._graph.surgery.plan import Shapes, state_shapes
from secateurs._graph.trace.record import record

_MOST_FIELDS = 12
_MOST_BUILDS = 24
_PROBE = 840  # for a field that is None; many head counts divide it

Edits = dict[str, int]


@dataclass(frozen=True)
class SizeField:
    """An integer of the config, and the (key, axis) pairs of the state dict that grow with it."""

    address: str
    value: int
    axes: frozenset[tuple[str, int]]
    unset: bool = False  # the config has None, which means this value


def saves_config(model: nn.Module) -> bool:
    """Whether the model's library rebuilds it from a config that is saved beside its weights.

    This covers transformers, diffusers, the Hub's mixin and any other class with their convention.
    """
    return callable(getattr(type(model), "from_pretrained", None)) or any(
        callable(getattr(model, name, None)) for name in ("save_pretrained", "save_config")
    )


def has_config(model: nn.Module) -> bool:
    """Whether the model has a transformers config, which we can edit to describe a cut."""
    return hasattr(model, "from_pretrained") and hasattr(vars(model).get("config"), "to_dict")


def find_size_fields(model: nn.Module, lengths: set[int]) -> list[SizeField]:
    """Find the config's fields that set sizes. `lengths` are those of the axes that can be cut."""
    shapes = state_shapes(model)
    if _shapes_from(model, {}) != shapes:
        return []

    def moved(edits: Edits) -> frozenset[tuple[str, int]] | None:
        probed = _shapes_from(model, edits)
        if probed is None or probed.keys() != shapes.keys():
            return None
        pairs = ((key, enumerate(zip(shapes[key], probed[key], strict=False))) for key in shapes)
        return frozenset((key, dim) for key, each in pairs for dim, (a, b) in each if a != b)

    fields = dict(entries_within(model.config, "config"))
    filled: Edits = {}
    for address in (address for address, value in fields.items() if value is None):
        if axes := moved({address: _PROBE}):
            value = min(shapes[key][dim] for key, dim in axes)
            if moved({address: value}) == frozenset():
                filled[address] = value
    size_fields = []
    for address, value in (fields | filled).items():
        if type(value) is int and value > 1 and any(length % value == 0 for length in lengths):
            axes = moved(filled | {address: 2 * value})
            if axes or (axes is not None and "head" in address):
                size_fields.append(SizeField(address, value, axes, address in filled))
    return size_fields


def describing_edits(
    original: nn.Module,
    small: nn.Module,
    size_fields: list[SizeField],
    counts: set[tuple[int, int]],
    call: Call,
) -> Edits | None:
    """Return config edits from which the cut model can be rebuilt, or None if there are none.

    `counts` holds each group's width before and after the cut. Some of those count heads.
    """
    wanted = state_shapes(small)
    for edits in itertools.islice(
        _proposals(state_shapes(original), wanted, size_fields, counts), _MOST_BUILDS
    ):
        if _shapes_from(original, edits) == wanted and _runs_alike(small, edits, call):
            return edits
    return None


def _proposals(
    before: Shapes, after: Shapes, size_fields: list[SizeField], counts: set[tuple[int, int]]
) -> Iterator[Edits]:
    """Yield sets of edits that would account for every changed shape, the likeliest first."""
    if before.keys() != after.keys():
        return
    ratios = {
        (key, dim): Fraction(new, old)
        for key in before
        for dim, (old, new) in enumerate(zip(before[key], after[key], strict=True))
        if new != old
    }
    scaled = {}
    for size_field in size_fields:
        # A field that moves no axis is left as it is.
        ratio, *others = {ratios.get(axis, 1) for axis in size_field.axes} or {1}
        if not others and ratio < 1 and (size_field.value * ratio).denominator == 1:
            scaled[size_field] = int(size_field.value * ratio)
    covers = [
        subset
        for size in range(1, min(len(scaled), _MOST_FIELDS) + 1)
        for subset in itertools.combinations(list(scaled)[:_MOST_FIELDS], size)
        if set().union(*(size_field.axes for size_field in subset)) == ratios.keys()
    ]
    # Heads are removed whole, so an edit to the head size is tried last.
    covers.sort(
        key=lambda subset: sum(
            not each.address.endswith("heads") and "head" in each.address for each in subset
        )
    )
    head_counts = [
        [(size_field.address, new) for old, new in sorted(counts) if old == size_field.value]
        for size_field in size_fields
        if not size_field.axes
    ]
    unset = {size_field.address: size_field.value for size_field in size_fields if size_field.unset}
    for subset in covers:
        sizes = {size_field.address: scaled[size_field] for size_field in subset}
        for heads in itertools.product(*filter(None, head_counts)):
            yield unset | sizes | dict(heads)


def _build(model: Any, edits: Mapping[str, int]) -> nn.Module:
    """Build a model from the edited config, as `from_pretrained` would after a save."""
    holder = nn.Module()
    holder.config = copy.deepcopy(model.config)
    for address, value in edits.items():
        set_integer(holder, address, value)
    edited: Any = holder.config
    with quiet():
        config = type(edited).from_dict(edited.to_dict())
        config._attn_implementation = edited._attn_implementation
        config._experts_implementation = getattr(edited, "_experts_implementation", None)
        return type(model)(config)


def _shapes_from(model: nn.Module, edits: Edits) -> Shapes | None:
    try:
        with torch.device("meta"):
            return state_shapes(_build(model, edits))
    except Exception:
        return None


def _runs_alike(small: nn.Module, edits: Edits, call: Call) -> bool:
    """Whether a model built from the edited config runs the same operators as the cut one."""
    edited, example = throwaway(small), next(small.parameters())
    for address, value in edits.items():
        set_integer(edited, address, value)
    try:
        rebuilt = _build(small, edits).to(example.device, example.dtype).eval()
        rebuilt.load_state_dict(small.state_dict())
        # What runs after the model, such as an embedder's pooling, is no part of its config.
        vars(rebuilt).update({k: v for k, v in vars(small).items() if "_forward_hooks" in k})
        buffers = zip(rebuilt.buffers(), small.buffers(), strict=True)
        return all(close(new, old) for new, old in buffers) and (
            len({record(model, call).fingerprint() for model in (small, edited, rebuilt)}) == 1
        )
    except Exception:
        return False
