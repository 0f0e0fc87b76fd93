"""Out-of-distribution detection by the clusters that activations fall in.

Lehmann and Ebner, Layer-wise Activation Cluster Analysis of CNNs to Detect Out-of-Distribution
Samples (2021), with principal components in place of UMAP.
"""

import warnings
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from secateurs._audit.checks.context import CheckContext, Inapplicable
from secateurs._audit.checks.ood import separation
from secateurs._audit.subjects import Subject
from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.models import throwaway
from secateurs._report.figures import CheckFigures

_LAYERS, _COMPONENTS, _LEAST_EACH_CLASS = 4, 50, 8


def laca(context: CheckContext) -> CheckFigures:
    batches = context.classified
    labels = np.concatenate([batch.labels.numpy() for batch in batches if batch.labels is not None])
    classes, labels = np.unique(labels, return_inverse=True)
    if len(classes) < 2 or len(labels) < _LEAST_EACH_CLASS * len(classes):
        raise Inapplicable(
            f"it needs two classes or more, with {_LEAST_EACH_CLASS} sampled examples each"
        )
    fits = np.random.default_rng(context.seed).permutation(len(labels)) < len(labels) // 2
    fitted = np.flatnonzero(fits)

    def figures(subject: Subject) -> dict[str, Any]:
        shares = []
        for layer in _activations(subject, [*batches, *context.ood_sample]):
            known, new = layer[fitted], np.delete(layer, fitted, 0)
            shares.append(_class_shares(known, labels[fitted], len(classes), new, context.seed))
        return separation(*np.split(score(np.array(shares)), [(~fits).sum()]))

    ood_examples = sum(batch.size for batch in context.ood_sample)
    measured = context.for_each(figures, modules_only=True)
    return replace(measured, examples=(~fits).sum(), ood_examples=ood_examples)


def score(shares: np.ndarray) -> np.ndarray:
    """Reduce (layers, examples, classes) to the best class's least share in any layer."""
    return shares.min(0).max(-1)


def _activations(subject: Subject, batches: list[Batch]) -> list[np.ndarray]:
    """Collect the pooled outputs of a few evenly spaced layers, ending with the last."""
    model = throwaway(subject.module)
    layers = [m for m in model.modules() if any(p.ndim > 1 for p in m.parameters(recurse=False))]
    outputs: dict[nn.Module, Any] = {}
    kept = defaultdict(list)
    for layer in layers:
        layer.register_forward_hook(partial(_store_pooled, outputs))
    for batch in batches:
        outputs.clear()
        subject.adapted(batch.call).outputs(model)
        ran = [layer for layer, output in outputs.items() if len(output) == batch.size]
        for place in {len(ran) * (n + 1) // _LAYERS - 1 for n in range(_LAYERS)} - {-1}:
            kept[ran[place]].append(outputs[ran[place]])
    complete = [torch.cat(parts).numpy() for parts in kept.values() if len(parts) == len(batches)]
    if not complete:
        raise Inapplicable("no layer with weights gave an output for each example")
    return complete


def _store_pooled(outputs: dict[nn.Module, Any], layer: nn.Module, _: Any, output: Any) -> None:
    values = torch.atleast_2d(trees.tensors(output)[0]).float()
    if values.ndim == 3:
        values = values.mean(2 if isinstance(layer, nn.Conv1d) else 1)
    elif values.ndim == 4 and isinstance(layer, nn.Conv2d):
        values = F.adaptive_avg_pool2d(values, 2).flatten(1)
    elif values.ndim > 3:
        values = (
            values.flatten(1, -2).mean(1)
            if isinstance(layer, nn.Linear)
            else values.flatten(2).mean(2)
        )
    outputs[layer] = values.cpu().nan_to_num()


def _class_shares(
    known: np.ndarray, labels: np.ndarray, classes: int, new: np.ndarray, seed: int
) -> np.ndarray:
    """Cluster `known`, and return each class's share of the cluster of each `new` input."""
    from sklearn import cluster, decomposition, metrics, pipeline, preprocessing

    def silhouette(clusters: Any) -> float:
        is_split = 1 < len(set(clusters.labels_)) < len(points)
        return metrics.silhouette_score(points, clusters.labels_) if is_split else -1

    reduce = pipeline.make_pipeline(
        preprocessing.StandardScaler(),
        decomposition.PCA(min(_COMPONENTS, *known.shape), random_state=seed),
    )
    counts = sorted({min(max(2, round(classes * times)), len(known)) for times in (0.5, 1, 2, 3)})
    with warnings.catch_warnings(action="ignore"):  # about layers whose outputs are all alike
        points = reduce.fit_transform(known)
        best = max(
            (cluster.KMeans(k, n_init=2, random_state=seed).fit(points) for k in counts),
            key=silhouette,
        )
    members = np.zeros((best.n_clusters, classes))
    np.add.at(members, (best.labels_, labels), 1)
    return (members / members.sum(1, keepdims=True).clip(1))[best.predict(reduce.transform(new))]
