"""Lining up every output of two models, so that they can be compared entry by entry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

_MOST_MATCHED = 2000  # rows of one example, since matching takes cubic time
_LEAST_RANKED = 10  # rows that must be in descending order before it is taken as a ranking

ByName = dict[str, Tensor]  # one model's outputs


@dataclass(frozen=True)
class OutputPair:
    """One output of both models, in the same shape."""

    name: str
    original: Tensor
    candidate: Tensor
    examples: Tensor  # for each row, the example of the batch that it belongs to
    is_set: bool = False  # its rows are items such as detections, which were matched and padded


def named_outputs(outputs: list[Tensor]) -> ByName:
    """The outputs on the CPU, under their keys or else their positions."""
    names = getattr(outputs, "names", None) or ()
    if len(set(names)) != len(outputs):
        names = [str(number) for number in range(len(outputs))]
    return {name: _as_values(output.cpu()) for name, output in zip(names, outputs, strict=True)}


def _as_values(output: Tensor) -> Tensor:
    """The output as a dense, real tensor, in floats unless it holds classes or indices."""
    output = output.to_dense()
    if output.is_complex():
        return torch.view_as_real(output.resolve_conj())
    is_image = output.dtype == torch.uint8 and output.ndim == 4 and 3 in output.shape[1::2]
    return output.float() if is_image else output


def lists_examples(names: Sequence[str], size: int) -> bool:
    """Whether the names could be those of a list with an entry for each example."""
    return {_split_index(name)[0] for name in names} == set(range(size))


def _split_index(name: str) -> tuple[int | None, str]:
    """Split "3.boxes" into the list index 3 and the field "boxes"."""
    keys = name.split(".")
    places = [place for place, key in enumerate(keys) if key.isdecimal()]
    index = int(keys.pop(places[0])) if places else None
    return index, ".".join(keys)


def varying_axis(original: Tensor, candidate: Tensor) -> int | None:
    """The axis along which two outputs hold different numbers of items, if there is one."""
    if original.ndim != candidate.ndim or original.shape == candidate.shape:
        return None
    if original.shape[1:] == candidate.shape[1:]:
        return 0
    return 1 if original.ndim == 3 and original.shape[::2] == candidate.shape[::2] else None


def pair_listed(original: ByName, candidate: ByName, size: int) -> list[OutputPair]:
    """Pair outputs that come as a list with a tensor or a dictionary for each example."""
    entries: list[tuple[ByName, ByName]] = [({}, {}) for _ in range(size)]
    for name, either in (candidate | original).items():
        index, field = _split_index(name)
        assert index is not None
        for entry, outputs in zip(entries[index], (original, candidate), strict=True):
            entry[field] = torch.atleast_1d(outputs.get(name, torch.atleast_1d(either)[:0]))
    return [pair for n, entry in enumerate(entries) for pair in _pair_sets(*entry, n, 1)]


def pair_batched(
    original: ByName, candidate: ByName, size: int, axis: int | None
) -> list[OutputPair]:
    """Pair outputs that each cover the whole batch. `axis` is the one that counts items.

    Outputs whose shapes differ in any other way are left out.
    """
    axis = 1 if axis is None and any(map(_is_ranking, original.values())) else axis
    sets = _item_fields(original, candidate, size, axis)
    pairs = [
        OutputPair(name, old, candidate[name].reshape(old.shape), _spread(len(old), size))
        for name, old in original.items()
        if name not in sets and old.squeeze().shape == candidate[name].squeeze().shape
    ]
    if axis == 0:
        old, new = ({name: side[name] for name in sets} for side in (original, candidate))
        return [*pairs, *_pair_sets(old, new, 0, size)]
    for example in range(size if sets else 0):
        old, new = ({name: side[name][example] for name in sets} for side in (original, candidate))
        pairs += _pair_sets(old, new, example, 1)
    return pairs


def _is_ranking(output: Tensor) -> bool:
    """Whether each example's items are sorted by a score, as a detector's best boxes are."""
    if output.ndim not in (2, 3) or not output.is_floating_point() or not output.numel():
        return False
    if not _LEAST_RANKED <= output.shape[1] <= _MOST_MATCHED or output.shape[2:].numel() > 64:
        return False
    is_score = (output[:, 0] <= 1) & (output[:, -1] >= 0) & (output.diff(dim=1) <= 0).all(1)
    return bool((is_score.all(0) & ((output.diff(dim=1) < 0).sum(1) > 2).any(0)).any())


def _item_fields(original: ByName, candidate: ByName, size: int, axis: int | None) -> list[str]:
    """The names of the outputs that have a row for each item."""

    def has_items(old: Tensor, new: Tensor) -> bool:
        if axis == 0:
            return old.shape[1:] == new.shape[1:] and (size == 1 or {len(old), len(new)} != {size})
        is_batched = old.ndim == new.ndim > 1 and len(old) == len(new) == size
        return is_batched and old.shape[2:] == new.shape[2:] and old.shape[1] in lengths

    if axis is None:
        return []
    lengths = {
        old.shape[1]
        for name, old in original.items()
        if varying_axis(old, candidate[name]) == 1 or _is_ranking(old)
    }
    return [name for name, old in original.items() if has_items(old, candidate[name])]


def _spread(rows: int, examples: int) -> Tensor:
    """Assign rows to examples in order. It is exact when there is a row for each."""
    return torch.arange(rows) * examples // max(rows, 1)


def _pair_sets(original: ByName, candidate: ByName, first: int, count: int) -> Iterator[OutputPair]:
    """Pair the fields of the items of `count` examples. An item that one model lacks is zeros."""
    groups: dict[tuple[int, int], list[str]] = {}
    for name, old in original.items():
        if old.ndim == candidate[name].ndim:
            groups.setdefault((len(old), len(candidate[name])), []).append(name)
    for names in groups.values():
        padded = [_padded(original[name], candidate[name]) for name in names]
        order = _closest_rows(padded)
        for name, (old, new) in zip(names, padded, strict=True):
            yield OutputPair(name, old, new[order], first + _spread(len(old), count), is_set=True)


def _padded(original: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
    shape = [*map(max, original.shape, candidate.shape)]

    def pad(output: Tensor) -> Tensor:
        missing = [wanted - length for wanted, length in zip(shape, output.shape, strict=True)]
        return F.pad(output, [side for each in reversed(missing) for side in (0, each)])

    return pad(original), pad(candidate)


def _closest_rows(fields: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The order of the candidate's rows that best matches the original's.

    Two detections with nearly equal scores change places under the slightest noise.
    """
    rows = len(fields[0][0])
    tables = [torch.stack(pair).double().nan_to_num(0, 0, 0) for pair in fields if pair[0].ndim < 3]
    if not tables or not 1 < rows <= _MOST_MATCHED:
        return torch.arange(rows)
    columns = torch.cat([table.reshape(2, rows, -1) for table in tables], 2)
    columns /= columns.square().mean((0, 1)).sqrt().clamp(min=1e-12)
    distances = torch.cdist(columns[0], columns[1], p=1)
    return torch.from_numpy(linear_sum_assignment(distances.numpy())[1])
