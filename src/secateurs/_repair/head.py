"""Refitting a model's last linear layer to what it is given after a resize."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from secateurs._calibrate.precision import quick_outputs
from secateurs._data.batches import Batch
from secateurs._data.models import throwaway
from secateurs._graph.analysis import Analysis
from secateurs._repair.refit import is_for_validation, refittable
from secateurs._repair.ridge import Fold, best_fit

# Weaker ridges lower the squared error further, but only by fitting each example's shift and scale.
_LEAST_RIDGE = 3


def find_head(analysis: Analysis, small: nn.Module) -> str | None:
    """Return the last layer's path if it is linear, uncut, and runs once on each example."""
    key, sites = [("", []), *analysis.layers.items()][-1]
    path = key.removesuffix(".weight")
    layers = [dict(each.named_modules()).get(path) for each in (analysis.model, small)]
    widths = {x.out_features if type(x) is nn.Linear else None for x in layers}
    is_pooled = [site.rows for site in sites] == [analysis.call.size]
    is_whole = len(widths) == 1 and None not in widths
    return path if is_pooled and is_whole and key in refittable(analysis) else None


def refit_head(
    small: nn.Module, original: nn.Module, path: str, batches: Iterable[Batch], bfloat16: bool
) -> bool:
    """Change the layer in place if that helps on the validation examples, and tell if it did."""
    head, folds, first = small.get_submodule(path), (Fold(), Fold()), 0
    assert isinstance(head, nn.Linear)
    read, read_original = (_reader(each, path, bfloat16) for each in (small, original))
    for batch in batches:
        (inputs, _), (_, wanted) = read(batch), read_original(batch)
        with torch.no_grad():
            errors = wanted - head(inputs.to(head.weight.dtype))
        is_validation = is_for_validation(first + torch.arange(len(inputs)))
        for fold, rows in zip(folds, (~is_validation, is_validation), strict=True):
            fold.add(inputs[None, rows], errors[None, rows], inputs.new_ones(int(rows.sum())))
        first += batch.size
    if (fit := best_fit(*folds, head.bias is not None, _LEAST_RIDGE)) is None:
        return False
    head.weight.data += fit.change[0, :-1].T
    if head.bias is not None:
        head.bias.data += fit.change[0, -1]
    return True


def _reader(model: nn.Module, path: str, bfloat16: bool) -> Callable[[Batch], list[Tensor]]:
    """Return a function that runs a batch, and gives the layer's inputs and outputs as rows."""
    model, seen = throwaway(model), list[Tensor]()

    def keep(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        seen[:] = (
            x.reshape(-1, x.shape[-1]).to(torch.float32, copy=True) for x in (*inputs, output)
        )

    def read(batch: Batch) -> list[Tensor]:
        quick_outputs(batch.call, model, bfloat16)
        return seen

    model.get_submodule(path).register_forward_hook(keep)
    return read
