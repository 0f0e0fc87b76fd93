"""`prune` with a criterion that zeroes single weights."""

import zlib
from dataclasses import replace
from typing import Any

from secateurs._audit.costs.timed import counted
from secateurs._data.models import weights_file
from secateurs._errors import SecateursError
from secateurs._graph.analysis import Analysis
from secateurs._methods.edit import Edit
from secateurs._papers.weight_masks import MASKS
from secateurs._report.figures import Figures
from secateurs._report.report import Report
from secateurs._store.result import Result, unmeasured_result


def masked(analysis: Analysis, remove: float, criterion: str, options: dict[str, Any]) -> Result:
    small, plan = Edit.nothing(analysis).applied()
    names = {key.partition("#")[0] for key in analysis.layers} - analysis.protected
    weights = {name: each for name, each in small.named_parameters() if name in names}
    if not weights:
        raise SecateursError("The model has no linear layer or convolution to mask.")
    for name, mask in MASKS[criterion](weights, remove, **options).items():
        weights[name].masked_fill_(~mask.to(weights[name].device), 0)
    original, candidate = (
        replace(
            counted(model, analysis.call),
            compressed_size_mb=len(zlib.compress(weights_file(model), 1)) / 1e6,
        )
        for model in (analysis.model, small)
    )
    before, after = original.compressed_size_mb, candidate.compressed_size_mb
    note = (
        "Single weights were set to zero, so the model is no faster and its files are as large. "
        f"Only once compressed do its weights shrink, from {before:.3g} MB to {after:.3g} MB."
    )
    figures = Figures(original=original, candidate=candidate, notes=(note,))
    return unmeasured_result(small, plan, Report(figures), analysis.example)
