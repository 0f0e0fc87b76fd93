"""Labels that write "no" and "yes" as something other than 0 and 1."""

from dataclasses import dataclass

import torch
from torch import Tensor

IGNORE_INDEX = -100  # torch's mark for a label that does not count
VOID = 255  # the usual mark for a pixel without a label
_TOLERANCE = 4e-3  # the rounding of bfloat16


@dataclass(frozen=True)
class LabelCoding:
    """The two values that stand for 0 and 1: -1 and +1, 1 and 2, or a smoothed 0 and 1."""

    no: float
    yes: float

    def decode(self, labels: Tensor) -> Tensor:
        """The labels as 0 and 1, with `IGNORE_INDEX` for any other value."""
        is_no, is_yes = (
            (labels.double() - each).abs() < _TOLERANCE for each in (self.no, self.yes)
        )
        return is_yes.long().where(is_no | is_yes, IGNORE_INDEX)


def is_missing(labels: Tensor) -> Tensor:
    """Which labels are marked as missing in a way that cannot be taken for a class."""
    return labels.isnan() | (labels.double() == IGNORE_INDEX)


def known_values(labels: Tensor) -> Tensor:
    """The labels that are not missing, flattened."""
    return labels[~is_missing(labels)].double()


def find_coding(labels: Tensor) -> LabelCoding | None:
    """The coding of labels that take exactly two values, unless those are 0 and 1."""
    values = known_values(labels)
    if not len(values):
        return None
    coding = LabelCoding(values.min().item(), values.max().item())
    is_smoothed = 0 <= coding.no < 0.5 < coding.yes <= 1 and (coding.no, coding.yes) != (0, 1)
    if not (is_smoothed or (coding.no, coding.yes) in ((-1, 1), (1, 2))):
        return None
    return coding if (coding.decode(values) >= 0).all() else None


def are_distributions(values: Tensor, axis: int) -> bool:
    """Whether the values are probabilities that sum to 1 along the axis."""
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return bool(values.min() >= 0 and (values.sum(axis) - 1).abs().max() < 0.02)
