"""Ranking units by their weights alone."""

import numpy as np
import torch

from secateurs._graph.analysis import Analysis


def magnitude_orders(analysis: Analysis) -> list[np.ndarray]:
    """Order each group's units by the sum of squares of their parameters, the largest first."""
    coupling, trace = analysis.coupling, analysis.trace
    squares = np.zeros(coupling.widths.sum() + 1)
    for value, name in trace.weights.items():
        for dim, labels in enumerate(analysis.flow.axes[value]):
            if value in trace.parameters and coupling.can_cut(labels):
                slices = (
                    analysis.tensors[name].detach().movedim(dim, 0).reshape(value.shape[dim], -1)
                )
                norms = torch.linalg.vector_norm(slices.float(), dim=1).cpu().numpy()
                np.add.at(squares, coupling.unit_of[labels], norms**2)
    spans = zip(coupling.starts, coupling.widths, strict=True)
    return [np.argsort(-squares[start : start + width], kind="stable") for start, width in spans]
