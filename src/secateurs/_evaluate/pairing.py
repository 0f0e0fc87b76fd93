"""Running both models, and pairing their main outputs."""

from collections import defaultdict

import torch
from torch import Tensor

from secateurs._data.batches import Batch
from secateurs._data.calls import Predictor
from secateurs._errors import SecateursError
from secateurs._evaluate.metrics.predictions import squared_error
from secateurs._evaluate.tasks import PairedOutputs


def main_output(outputs: list[Tensor]) -> tuple[Tensor, str]:
    output, name = main_of(outputs)
    return output.cpu(), name


def main_of(outputs: list[Tensor]) -> tuple[Tensor, str]:
    """The logits if an output is so named, or else the first that holds floats; and its name."""
    names = getattr(outputs, "names", None) or [""] * len(outputs)
    output, name = min(
        zip(outputs, names, strict=True),
        key=lambda each: (not each[0].ndim, each[1] != "logits", not each[0].is_floating_point()),
    )
    return torch.atleast_1d(output), name


class Pairing:
    """Runs batches, and counts what needs no knowledge of the task."""

    def __init__(self, original: Predictor, candidate: Predictor) -> None:
        self._predictors = original, candidate
        self._errors: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        self.examples = 0
        # Examples with NaN: for the original, and for the candidate alone.
        self.not_numbers = [0, 0]

    @property
    def output_error(self) -> float | None:
        shares = [(part / whole).item() for part, whole in self._errors.values() if whole]
        return (sum(shares) / len(shares)) ** 0.5 if shares else None

    def __call__(self, batch: Batch) -> PairedOutputs:
        self.examples += batch.size
        before, after = (run(batch.call) for run in self._predictors)
        (old, name), (new, _) = main_output(before), main_output(after)
        same_kind = old.is_floating_point() == new.is_floating_point()
        if old.squeeze().shape != new.squeeze().shape or not same_kind or not old.numel():
            raise SecateursError(
                f"The two models' outputs cannot be paired: the original returned {old.dtype} "
                f"{list(old.shape)} and the candidate {new.dtype} {list(new.shape)}. Choose the "
                "outputs with forward=, or pass a function as metric=."
            )
        new = new.reshape(old.shape)
        all_pair = [each.shape for each in before] == [each.shape for each in after]
        for number, pair in enumerate(
            zip(before, after, strict=True) if all_pair else [(old, new)]
        ):
            if pair[0].is_floating_point():
                self._errors[number] += squared_error(pair[0].cpu(), pair[1].cpu())
        if old.is_floating_point() and not (old.sum() + new.sum()).isfinite():
            was_bad, is_bad = (
                ~(each < torch.inf).reshape(len(each), -1).all(1) for each in (old, new)
            )
            self.not_numbers[0] += int(was_bad.sum())
            self.not_numbers[1] += int((is_bad & ~was_bad).sum())
            old, new = (each.nan_to_num(0, 0, -torch.inf) for each in (old, new))
        return PairedOutputs(batch, old, new, name)
