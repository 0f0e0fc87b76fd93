"""Criteria on what the layers that read a unit see of it."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import entropy
from torch import Tensor

from secateurs._calibrate.sensitivity import observe
from secateurs._data.calls import Call
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.replay import Programs
from secateurs._papers.units import Place, Units

BY_ACTIVATIONS = ("apoz", "entropy")
_BINS = 16


def activation_scores(
    analysis: Analysis, units: Units, calls: Sequence[Call]
) -> dict[str, np.ndarray]:
    coupling, programs = analysis.coupling, Programs(analysis.plain_model)
    places = {
        key: Place(key, dim, coupling.unit_of[labels])
        for key, (site, *_) in analysis.layers.items()
        for dim, labels in enumerate(analysis.flow.axes[site.input])
        if labels is not None and coupling.can_cut(labels)
    }
    active, means = defaultdict(list), defaultdict(list)
    for call in calls:
        program = programs(call)
        seen = observe(program, call, keys := places.keys() & program.layers.keys())
        for key in keys:
            x, dim = seen[program.layers[key][0]].input.float(), places[key].dim
            x = x.movedim(dim, 0).reshape(x.shape[dim], len(x) if dim else 1, -1)
            active[key].append((x > 0).float().mean(2))
            means[key].append(x.mean(2))
    found = [places[key] for key in places if key in means]
    return {
        "apoz": units.mean(found, lambda place: torch.cat(active[place.name], 1).mean(1)),
        "entropy": units.mean(found, lambda place: _entropies(torch.cat(means[place.name], 1))),
    }


def _entropies(values: Tensor) -> Tensor:
    """Of each row's histogram, over the range of all rows."""
    bins = ((values - values.min()) / (values.max() - values.min() + 1e-12) * _BINS).long()
    counts = torch.zeros(len(values), _BINS + 1).scatter_add_(
        1, bins.cpu(), torch.ones(values.shape)
    )
    return torch.from_numpy(entropy(counts.numpy(), axis=1))
