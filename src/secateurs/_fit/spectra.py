"""The loss of a layer at each rank, and its best approximation of a given rank.

Let H = R R^T be the Gram matrix of the layer's inputs, and G = L L^T that of its output gradients.
Replacing the weight W by V then costs |L^T (W - V) R|^2. So the singular values of L^T W R give the
loss, and its leading left singular vectors give the best V.
"""

import numpy as np
import torch
from torch import Tensor

from secateurs._fit.moments import Gram, column_scales, damped_cholesky, damping_for
from secateurs._fit.readers import weighted_matrix
from secateurs._fit.statistics import LayerStatistics
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.factored import break_even


def rank_losses(analysis: Analysis, key: str, stats: LayerStatistics) -> np.ndarray:
    """Return the layer's predicted loss at each rank, from 0 to full."""
    weight = weighted_matrix(analysis, analysis.layers[key][0], stats)[0]
    # Squaring in float32 would hide the singular values below a thousandth of the largest.
    scaled = _times_root(weight, input_root(stats.inputs, stats.count)).double()
    small_side = scaled.T @ scaled if scaled.shape[0] > scaled.shape[1] else scaled @ scaled.T
    squares = torch.linalg.eigvalsh(small_side).clamp_min(0) / max(stats.weight, 1e-30)
    return np.append(squares.cumsum(0).flip(0).cpu().numpy(), 0)


def input_root(inputs: Gram, count: float) -> Tensor:
    """Return R. With too few rows, return only its diagonal, which is the weighting of FWSVD."""
    scales = column_scales(inputs.diagonal()[:, :-1])[0]
    if count < len(scales) or inputs.rows() is not None:
        return scales
    gram = inputs.total()[:, :-1, :-1]
    damping = damping_for(len(scales), count)
    return scales[:, None] * damped_cholesky(gram / scales / scales[:, None], damping)[0]


def truncated(weight: Tensor, rank: int, inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return the best V of that rank. `inputs` is R and `outputs` is L, or their diagonals."""
    outputs = outputs.diag() if outputs.ndim == 1 else outputs
    scaled = outputs.T @ weight
    kept = torch.linalg.svd(_times_root(scaled, inputs), full_matrices=False).U[:, :rank]
    return torch.linalg.solve_triangular(outputs.T, kept, upper=True) @ (kept.T @ scaled)


def welore_ranks(matrices: list[Tensor], remove: float) -> list[int | None]:
    """Choose ranks without data, by one threshold on all the singular values (WeLore).

    The threshold is the lowest that removes the share `remove` of the weights.
    """
    spectra = [torch.linalg.svdvals(each.float()).cpu().numpy() for each in matrices]
    shapes = [tuple(each.shape) for each in matrices]
    low, high = 0.0, 1.0
    for _ in range(30):
        ranks = ranks_above(spectra, shapes, middle := (low + high) / 2)
        saved = sum(m * n - r * (m + n) for r, (m, n) in zip(ranks, shapes, strict=True) if r)
        enough = saved >= remove * sum(each.numel() for each in matrices)
        low, high = (low, middle) if enough else (middle, high)
    return ranks_above(spectra, shapes, high)


def ranks_above(
    spectra: list[np.ndarray], shapes: list[tuple[int, ...]], threshold: float
) -> list[int | None]:
    """Return each matrix's rank at the threshold, or None if factoring would not shrink it."""
    ranks = [max(1, int((values > threshold * values[0]).sum())) for values in spectra]
    return [r if r < break_even(shape) else None for r, shape in zip(ranks, shapes, strict=True)]


def _times_root(matrix: Tensor, root: Tensor) -> Tensor:
    return matrix * root if root.ndim == 1 else matrix @ root
