"""Small seeded calls whose reports, together, have the keys that releases have written."""

import torch
from nets import ResidualNet, blobs, fit, mlp

import secateurs as sec

IN_TORCH = sec.Target(runtime="torch", threads=1)


def classifier():
    torch.manual_seed(0)
    images, labels = blobs(400)
    return fit(ResidualNet(), images[:200], labels[:200]), (images[200:], labels[200:])


def reports():
    model, data = classifier()
    rows = torch.randn(200, 16)
    quiet = {"progress": False, "target": IN_TORCH}
    pruned = sec.prune(model, data[0][:1], remove=0.6)
    yield "prune", pruned.report
    yield "masks", sec.prune(mlp(16, 8, 4), rows[:1], criterion="weights").report
    training = {"steps": 2, "criterion": "blend", "recipes": ["low_churn"]}
    yield "training", sec.shrink(model, data, macs=0.5, **training, **quiet).report
    yield "max_drop", sec.shrink(model, data, max_drop=0.5, **quiet).report
    options = {"size_mb": 0.1, "methods": ["int8"], "progress": False}
    yield "int8", sec.shrink(mlp(16, 256, 256, 4), rows, **options).report
    extras = {"subgroups": data[1] % 2, "checks": ["noise"], "class_names": list("abcdef")}
    yield "audit", sec.audit(model, pruned.model, data, **extras, **quiet)

    def mean_output(model, rows):
        return model(rows).mean(1)

    yield "metric", sec.audit(mlp(16, 8, 4), mlp(16, 4, 4), rows, metric=mean_output, **quiet)
