"""Audits of outputs that a test chooses."""

import copy

import torch
from nets import Net

import secateurs as sec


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


def logits_for(answers, classes):
    return 4.0 * torch.eye(classes)[answers]


def nudged(model, size=0.05):
    """A copy with noise on its weights."""
    other = copy.deepcopy(model)
    with torch.no_grad():
        for weight in other.parameters():
            weight += size * torch.randn_like(weight)
    return other
