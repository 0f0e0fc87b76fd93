"""Truncating a layer's rank, for the inputs that it gets in the cut model."""

import torch
from torch import Tensor

from secateurs._fit.moments import Gram, damped_cholesky, with_constant
from secateurs._fit.precision import exact_products
from secateurs._fit.repair.samples import LayerSamples
from secateurs._fit.spectra import input_root, truncated


def truncation(
    samples: LayerSamples, weight: Tensor, rank: int, with_offset: bool
) -> Tensor | None:
    """Return the change that brings a weight of (outputs, columns) down to that rank.

    The change is (1, columns + 1, outputs), with the bias last. It is None if there are no rows.
    """
    pieces = [
        (each.inputs.float(), each.weight)
        for batch in range(len(samples.student.programs))
        for each in samples.in_batch(batch)
    ]
    total = sum(weights.sum() for _, weights in pieces)
    if not total:
        return None
    mean = with_offset * sum(weights @ inputs[0] for inputs, weights in pieces) / total
    gram = Gram()
    for inputs, weights in pieces:
        gram.add(with_constant(inputs - mean, weights))
    with exact_products():
        inputs = input_root(gram, sum(int(weights.count_nonzero()) for _, weights in pieces))
        change = truncated(weight, rank, inputs, _output_root(samples)) - weight
        return torch.cat([change.T, -(change @ mean)[None]])[None]


def _output_root(samples: LayerSamples) -> Tensor:
    """Return the Cholesky factor of the output gradients' Gram matrix, for the kept outputs."""
    gradients = samples.original.layers[samples.key].gradients.total()
    kept = samples.kept_outputs[0].to(gradients.device)
    if gradients.shape[1] != len(kept):
        gradients = gradients.flatten().diag()[None]
    gradients = gradients[:, kept][:, :, kept]
    size = gradients.diagonal(dim1=1, dim2=2).mean().clamp_min(1e-30)
    return damped_cholesky(gradients / size, 0.03)[0]
