"""Audits of outputs that a test chooses."""

import copy

import torch
from nets import Net

import secateurs as sec
from secateurs._audit.comparison import compare_leniently
from secateurs._audit.drop import measure_drop
from secateurs._audit.findings.quality import AuditOptions
from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call, Outputs


def audit(original, candidate, data, **options):
    return sec.audit(original, candidate, data, progress=False, **options).to_dict()


def lookup(outputs):
    """A model that answers the number of an example with that row of `outputs`."""
    return Net(lambda self, rows: outputs[rows])


def report_of(before, after, labels=None, **options):
    data = torch.arange(len(before)), labels
    return sec.audit(lookup(before), lookup(after), data, progress=False, **options)


def audit_outputs(before, after, labels=None, **options):
    return report_of(before, after, labels, **options).to_dict()


def _predictor(outputs):
    """Serves a list by picking its entries, and anything else by picking each tensor's rows."""

    def predict(call):
        rows = call.args[0]
        if isinstance(outputs, list):
            return Outputs.of([outputs[row] for row in rows])
        return Outputs.of(trees.mapped(lambda tensor: tensor[rows], outputs))

    return predict


def _comparison(before, after, labels, batch_size):
    count = len(before if isinstance(before, list) else trees.tensors(before)[0])
    batches = [
        Batch(Call((rows,), {}), None if labels is None else labels[rows])
        for rows in torch.arange(count).split(batch_size)
    ]
    return _predictor(before), _predictor(after), batches


def figures_of(before, after, labels=None, batch_size=64, task=None, **options):
    """The figures of quality alone, which are much quicker than a whole audit."""
    comparison = _comparison(before, after, labels, batch_size)
    return compare_leniently(*comparison, AuditOptions(**options), task)[0]


def drop_of(before, after, labels=None, metric=None, batch_size=64):
    return measure_drop(*_comparison(before, after, labels, batch_size), metric)


def logits_for(answers, classes):
    return 4.0 * torch.eye(classes)[answers]


def nudged(model, size=0.05):
    """A copy with noise on its weights."""
    other = copy.deepcopy(model)
    with torch.no_grad():
        for weight in other.parameters():
            weight += size * torch.randn_like(weight)
    return other
