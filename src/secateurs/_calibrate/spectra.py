"""What a layer loses at each rank, and its best matrix of a given rank.

With H = R R^T and G = L L^T as in `surgeon`, replacing W by V costs |L^T (W - V) R|^2. The
singular values of L^T W R therefore give the loss, and its leading left vectors the best V.
"""

import numpy as np
import torch
from torch import Tensor

from secateurs._calibrate.moments import Gram, column_scales, damped_cholesky
from secateurs._calibrate.readers import weighted_matrix
from secateurs._calibrate.statistics import LayerStatistics
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.factored import break_even

_DAMPING = 0.01


def rank_losses(analysis: Analysis, key: str, seen: LayerStatistics) -> np.ndarray:
    """By rank, from 0 to all."""
    weight = weighted_matrix(analysis, analysis.layers[key][0], seen)[0]
    scaled = _times(weight, input_root(seen.inputs, seen.count))
    small_side = scaled.T @ scaled if scaled.shape[0] > scaled.shape[1] else scaled @ scaled.T
    squares = torch.linalg.eigvalsh(small_side).clamp_min(0).double() / max(seen.weight, 1e-30)
    return np.append(squares.cumsum(0).flip(0).cpu().numpy(), 0)


def input_root(inputs: Gram, count: float) -> Tensor:
    """R, or only its diagonal where rows are too few, which is the Fisher weighting of FWSVD."""
    scales = column_scales(inputs.diagonal()[:, :-1])[0]
    if count < len(scales) or inputs.rows() is not None:
        return scales
    gram = inputs.total()[:, :-1, :-1]
    damping = _DAMPING + 0.1 * len(scales) / count
    return scales[:, None] * damped_cholesky(gram / scales / scales[:, None], damping)[0]


def truncated(weight: Tensor, rank: int, inputs: Tensor, outputs: Tensor) -> Tensor:
    """The roots R and L are triangular matrices, or vectors that stand for diagonal ones."""
    outputs = outputs.diag() if outputs.ndim == 1 else outputs
    scaled = outputs.T @ weight
    kept = torch.linalg.svd(_times(scaled, inputs), full_matrices=False).U[:, :rank]
    return torch.linalg.solve_triangular(outputs.T, kept, upper=True) @ (kept.T @ scaled)


def welore_ranks(matrices: list[Tensor], remove: float) -> list[int | None]:
    """Without data: one threshold on all spectra, the lowest that removes that share of weights."""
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
    """None for a matrix that its factors would not make smaller."""
    ranks = [max(1, int((values > threshold * values[0]).sum())) for values in spectra]
    return [r if r < break_even(shape) else None for r, shape in zip(ranks, shapes, strict=True)]


def _times(matrix: Tensor, root: Tensor) -> Tensor:
    return matrix * root if root.ndim == 1 else matrix @ root
