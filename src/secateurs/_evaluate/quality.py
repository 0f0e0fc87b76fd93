"""Comparing two models' outputs, a batch at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._evaluate.metrics.predictions import hits, predicted_classes, squared_error

Predictor = Callable[[Call], list[Tensor]]


@dataclass(frozen=True)
class Quality:
    examples: int
    accuracies: tuple[float, float] | None  # the original's, then the candidate's
    churn: float | None  # the share of predictions that changed
    output_error: float | None  # relative to the outputs' own size


def compare_outputs(original: Predictor, candidate: Predictor, batches: Iterable[Batch]) -> Quality:
    examples = 0
    sums: dict[str | int, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def count(name: str, flags: Tensor | None) -> None:
        if flags is not None:
            sums[name] += torch.tensor([flags.sum(), flags.numel()])

    for batch in batches:
        examples += batch.size
        before, after = ([t.cpu() for t in run(batch.call)] for run in (original, candidate))
        # A detector's outputs change in number, and cannot be paired.
        if [each.shape for each in before] != [each.shape for each in after]:
            continue
        for number, pair in enumerate(zip(before, after, strict=True)):
            if pair[0].is_floating_point():
                sums[number] += squared_error(*pair)
        # Together, so that both are read in the same way.
        main = next((n for n, output in enumerate(before) if output.ndim), None)
        if main is None:
            continue
        classes = predicted_classes(torch.cat([before[main], after[main]]), batch.labels)
        if classes is not None:
            old, new = classes.chunk(2)
            count("churn", old != new)
            if batch.labels is not None:
                count("original", hits(old, batch.labels))
                count("candidate", hits(new, batch.labels))

    shares = {name: (part / whole).item() for name, (part, whole) in sums.items() if whole}
    errors = [share for name, share in shares.items() if isinstance(name, int)]
    return Quality(
        examples,
        (shares["original"], shares["candidate"]) if "original" in shares else None,
        shares.get("churn"),
        (sum(errors) / len(errors)) ** 0.5 if errors else None,
    )
