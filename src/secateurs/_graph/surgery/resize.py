"""Making a model work on fewer pixels, while it takes and returns what it did before."""

import math
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.models import all_names
from secateurs._graph.surgery.integers import set_integer
from secateurs._graph.surgery.reductions import (
    Kept,
    UnsupportedInputError,
    submodule,
    whole_number,
    whole_numbers,
)

Size = tuple[int, ...]

_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
_running = threading.local()  # the size that each resize was given in this thread's latest call


@dataclass(frozen=True)
class PositionTable:
    """A weight with an entry for each patch, after `prefix` entries for tokens such as [CLS]."""

    name: str
    axis: int  # the first of the grid's axes, or the one axis that holds the flattened grid
    is_flat: bool
    prefix: int
    patch: int  # its side, in pixels


@dataclass(frozen=True)
class Resize:
    """A linear interpolation of one module's input. All sizes are those in the example."""

    method: ClassVar[str] = "resolution"
    fits_config: ClassVar[bool] = False

    module: str
    argument: int  # counted among the module's tensors
    before: Size
    after: Size
    steps: Size  # Other inputs are scaled alike, and rounded up to multiples of these.
    tables: tuple[PositionTable, ...] = ()
    integers: Mapping[str, int] = field(default_factory=dict)
    outer: str = ""  # the module whose dense outputs are resized back
    outputs: Mapping[int, Size] = field(default_factory=dict)  # their sizes, by their number
    one_size: bool = False  # whether the outputs would get wrong shapes at other sizes

    @property
    def takes_one_size(self) -> bool:
        return bool(self.one_size or self.tables or self.integers)

    def output_size(self, number: int, given: Size) -> list[int]:
        axes = zip(given, self.outputs[number], self.before, strict=True)
        return [_divided_up(n * own, old) for n, own, old in axes]

    def apply(self, model: nn.Module) -> Kept:
        hooks = _Hooks(self)
        submodule(model, self.module).register_forward_pre_hook(hooks.resize, with_kwargs=True)
        if self.outputs:
            submodule(model, self.outer).register_forward_hook(hooks.restore, prepend=True)
        for address, value in self.integers.items():
            set_integer(model, address, value)
        tensors = all_names(model)
        kept = {id(tensors[x.name]): self._resample(tensors[x.name], x) for x in self.tables}
        for module in model.modules():
            if isinstance(module, nn.Embedding) and id(module.weight) in kept:
                module.num_embeddings = len(module.weight)
        return {name: kept[id(each)] for name, each in tensors.items() if id(each) in kept}

    def _resample(self, tensor: Tensor, table: PositionTable) -> dict[int, list[int]]:
        """Resample the table in place, and return the old entry that is nearest to each new one."""
        old, new = ([n // table.patch for n in size] for size in (self.before, self.after))
        nearest = [(2 * torch.arange(m) + 1) * n // (2 * m) for n, m in zip(old, new, strict=True)]
        axis, count = table.axis, math.prod(new)
        if not table.is_flat:
            tensor.data = _resampled(tensor.data, axis, new)
            return {axis + n: each.tolist() for n, each in enumerate(nearest)}
        if not tensor.is_floating_point():  # the numbers of the positions
            tensor.data = tensor.data.narrow(axis, 0, table.prefix + count).clone()
            return {axis: [*range(table.prefix + count)]}
        prefix, grid = tensor.data.split([table.prefix, math.prod(old)], axis)
        grid = _resampled(grid.unflatten(axis, old), axis, new).flatten(axis, axis + 1)
        tensor.data = torch.cat([prefix, grid], axis)
        places = nearest[0][:, None] * old[1] + nearest[1] + table.prefix
        return {axis: [*range(table.prefix), *places.flatten().tolist()]}

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        before, after, steps = (whole_numbers(content[k], 1) for k in ("before", "after", "steps"))
        outputs = {int(n): whole_numbers(size, 1) for n, size in content["outputs"].items()}
        if len(before) not in _MODES or any(
            len(size) != len(before) for size in (steps, *outputs.values())
        ):
            raise ValueError("the sizes of a resize have different numbers of axes")
        if any(not step <= new <= old for step, new, old in zip(steps, after, before, strict=True)):
            raise ValueError("a resize does not lower the resolution")
        tables = tuple(
            PositionTable(
                str(each["name"]),
                whole_number(each["axis"]),
                bool(each["is_flat"]),
                whole_number(each["prefix"]),
                whole_number(each["patch"], 1),
            )
            for each in content["tables"]
        )
        integers = {str(key): whole_number(n) for key, n in content["integers"].items()}
        place = str(content["module"]), whole_number(content["argument"])
        outer, one_size = str(content["outer"]), bool(content.get("one_size"))
        return cls(*place, before, after, steps, tables, integers, outer, outputs, one_size)


class _Hooks:
    """A resize's two hooks, in one object that `copy.deepcopy` and pickle copy with the model."""

    def __init__(self, resize: Resize) -> None:
        self._resize = resize

    def resize(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        resize, tensors = self._resize, trees.tensors((args, kwargs))
        given = tensors[resize.argument].shape[-len(resize.before) :]
        if resize.outputs:
            vars(_running)[str(id(self))] = given
        size = [*resize.after]
        if not resize.takes_one_size:
            axes = zip(given, resize.after, resize.before, resize.steps, strict=True)
            size = [_divided_up(n * new, old * step) * step for n, new, old, step in axes]
        elif tuple(given) != resize.before:
            raise UnsupportedInputError(
                f"Since its resolution was lowered, '{resize.module or 'the model'}' takes only "
                f"the size {resize.before}, but it got {tuple(given)}. Resize the input, or shrink "
                "the original without the method 'resolution'."
            )
        tensors[resize.argument] = _interpolated(tensors[resize.argument], size)
        return trees.refilled((args, kwargs), tensors)

    def restore(self, module: nn.Module, args: Any, output: Any) -> Any:
        given, tensors = vars(_running).pop(str(id(self)), None), trees.tensors(output)
        if given is None:
            return output
        for number in self._resize.outputs:
            wanted = self._resize.output_size(number, given)
            tensors[number] = _interpolated(tensors[number], wanted)
        return trees.refilled(output, tensors)


def _divided_up(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


def _interpolated(x: Tensor, size: list[int]) -> Tensor:
    """Resize the last axes. Labels, such as the classes of a mask, are not mixed."""
    if x.ndim < len(size) + 2:
        return _interpolated(x.unsqueeze(0), size).squeeze(0)
    if not x.is_floating_point():
        return F.interpolate(x.float(), size, mode="nearest").to(x.dtype)
    return F.interpolate(x, size, mode=_MODES[len(size)])


def _resampled(table: Tensor, axis: int, size: list[int]) -> Tensor:
    """Resize this axis and the next."""
    planes = table.movedim((axis, axis + 1), (-2, -1))
    flat = F.interpolate(planes.reshape(1, -1, *planes.shape[-2:]).float(), size, mode="bicubic")
    planes = flat.reshape(*planes.shape[:-2], *size).to(table.dtype)
    return planes.movedim((-2, -1), (axis, axis + 1)).contiguous()
