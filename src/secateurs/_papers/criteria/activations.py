"""Criteria on a unit's activations, as the layers that read it receive them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import scipy
import torch
from torch import Tensor

from secateurs._data.calls import Call
from secateurs._fit.sensitivity import observe
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.replay import Programs
from secateurs._papers.units import UnitAxis, Units

BY_ACTIVATIONS = ("apoz", "entropy")
_BINS = 16


def activation_scores(
    analysis: Analysis, units: Units, calls: Sequence[Call]
) -> dict[str, np.ndarray]:
    """Score units by their share of positive activations, and by the entropy of their means."""
    coupling, programs = analysis.coupling, Programs(analysis.plain_model)
    axes = {
        key: UnitAxis(key, dim, coupling.unit_of[labels])
        for key, (site, *_) in analysis.layers.items()
        for dim, labels in enumerate(analysis.flow.axes[site.input])
        if labels is not None and coupling.can_cut(labels)
    }
    active, means = defaultdict(list), defaultdict(list)
    for call in calls:
        program = programs(call)
        observed = observe(program, call, keys := axes.keys() & program.layers.keys())
        for key in keys:
            x, dim = observed[program.layers[key][0]].input.float(), axes[key].dim
            x = x.movedim(dim, 0).reshape(x.shape[dim], len(x) if dim else 1, -1)
            active[key].append((x > 0).float().mean(2))
            means[key].append(x.mean(2))
    found = [axes[key] for key in axes if key in means]
    return {
        "apoz": units.mean(found, lambda axis: torch.cat(active[axis.name], 1).mean(1)),
        "entropy": units.mean(found, lambda axis: _entropies(torch.cat(means[axis.name], 1))),
    }


def _entropies(values: Tensor) -> Tensor:
    """Return the entropy of each row's histogram, with bins over the range of all rows."""
    bins = ((values - values.min()) / (values.max() - values.min() + 1e-12) * _BINS).long()
    counts = torch.zeros(len(values), _BINS + 1).scatter_add_(
        1, bins.cpu(), torch.ones(values.shape)
    )
    return torch.from_numpy(scipy.stats.entropy(counts.numpy(), axis=1))
