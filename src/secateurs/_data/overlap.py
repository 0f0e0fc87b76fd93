"""Finding examples that occur more than once, so that the report does not use calibration data."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from secateurs._data import trees
from secateurs._data.batches import Batch

# With fewer distinct examples than this, repeats are normal (as for a model of a few discrete
# states), and keeping them apart would leave too few on either side.
MIN_DISTINCT_EXAMPLES = 50


def example_digests(batch: Batch, divisible: bool) -> list[bytes]:
    """Return a hash of each example's inputs. A batch that cannot be divided has only one.

    The list is empty if the inputs hold no tensor, because they cannot then be compared.
    """
    tensors = trees.tensors(batch.call)
    if not tensors:
        return []
    if not divisible:
        return [digest(tensors)]
    mask = batch.call.kwargs.get("attention_mask")

    def without_padding(tensor: Tensor, row: int) -> Tensor:
        # A text is padded to the longest of its batch, so its copies may differ in length.
        if isinstance(mask, Tensor) and mask.ndim == 2 and tensor.shape[:2] == mask.shape:
            return tensor[row][mask[row].bool()]
        return tensor[row]

    return [digest(without_padding(each, row) for each in tensors) for row in range(batch.size)]


def digest(tensors: Iterable[Tensor]) -> bytes:
    """Return a hash of the tensors' shapes and values."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(repr(tuple(tensor.shape)).encode())
        for part in _dense_parts(tensor.detach().cpu()):
            flat = part.contiguous().as_strided([part.numel()], [1])
            hashed.update(flat.view(torch.uint8).numpy().data)
    return hashed.digest()


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout == torch.strided:
        return [tensor]
    sparse = tensor.to_sparse().coalesce()
    return [sparse.indices(), sparse.values()]


def repeat_notes(data: Any, has_repeats: bool, trains: bool) -> list[str]:
    """Return the report's notes on repeats in `data` that sampling could not keep apart."""
    if has_repeats and trains:
        return [
            "data holds some examples more than once, so training may have seen copies of the "
            "held-out examples. The figures may therefore be better than on new data."
        ]
    if isinstance(data, DataLoader) and not has_repeats:
        sampler = getattr(data.batch_sampler, "sampler", data.sampler)
        if getattr(sampler, "replacement", False):
            return [
                "data is drawn with replacement. If it is also transformed at random, a held-out "
                "example may have been used for calibration in another form."
            ]
    return []


class OverlapCheck:
    """Counts the report's examples that are also calibration examples.

    The report's batches may be a stream that can be read only once, so they are counted as they
    pass through `counted`, and `notes` is complete after that.
    """

    def __init__(self, calibration: Iterable[Batch], divisible: bool) -> None:
        self._divisible = divisible
        self._known = {key for each in calibration for key in example_digests(each, divisible)}
        self._shared = self._total = 0

    def counted(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        self._shared = self._total = 0
        for batch in batches:
            is_divided = self._divisible and batch.has_one_row_each
            shared = sum(key in self._known for key in example_digests(batch, is_divided))
            self._shared += shared * (1 if is_divided else batch.size)
            self._total += batch.size
            yield batch

    def notes(self) -> list[str]:
        if not self._shared:
            return []
        return [
            f"{self._shared:,} of the {self._total:,} evaluation examples also occur among the "
            "calibration examples, which chose and repaired the cut. The figures may therefore "
            "be better than on new data."
        ]
