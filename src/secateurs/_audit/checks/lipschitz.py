"""Certified bounds on the Lipschitz constant, for small networks of linear layers and ReLUs."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._audit.checks.context import CheckContext, Inapplicable, float_input
from secateurs._audit.metrics.lipschitz import Layers, lipschitz_bracket
from secateurs._audit.subjects import Subject
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.models import named_tensors
from secateurs._graph.trace.nodes import Value
from secateurs._graph.trace.record import record
from secateurs._report.figures import CheckFigures

_MOST_UNITS = 1024
_IDENTITIES = (
    "dropout",
    "flatten",
    "view",
    "reshape",
    "squeeze",
    "clone",
    "contiguous",
    "to",
    "alias",
    "detach",
)


def lipschitz(context: CheckContext, *, seconds: float = 10.0) -> CheckFigures:
    """Bound each model's Euclidean Lipschitz constant on the sample's bounding box, taking at most
    `seconds` for each."""
    call = context.sample[0].call
    if float_input(call).shape[1:].numel() > _MOST_UNITS:
        raise Inapplicable(f"it is for networks with at most {_MOST_UNITS:,} inputs")
    networks = {subject.side: _layers(subject, call) for subject in context.modules}
    inputs = torch.cat([_rows(float_input(batch.call)) for batch in context.sample]).numpy()

    def figures(subject: Subject) -> dict[str, Any]:
        layers = networks[subject.side]
        lower, upper = lipschitz_bracket(layers, inputs.min(0), inputs.max(0), 2, seconds)
        return {"lower": lower, "upper": upper}

    measured = context.for_each(figures, modules_only=True)
    return replace(measured, seconds=seconds, examples=len(inputs))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(len(tensor), -1).double().cpu()


def _layers(subject: Subject, call: Call) -> Layers:
    """Read the model as affine maps between ReLUs, with any BatchNorm folded in."""
    trace, tensors = record(subject.module, subject.adapted(call)), named_tensors(subject.module)
    unsupported = Inapplicable(
        f"the {subject.side} is not a chain of linear layers, BatchNorm and ReLU"
    )
    inputs = _rows(float_input(call))

    def array(value: Value | None, default: float = 0) -> Any:
        if value is None:
            return default
        if value not in trace.weights:
            raise unsupported
        return tensors[trace.weights[value]].detach().double().cpu().numpy()

    layers = [(np.eye(inputs.shape[1]), np.zeros(inputs.shape[1]))]
    latest = trace.inputs[0]
    for node in trace.nodes:
        if latest not in node.inputs:
            continue
        (weight, bias), given = layers[-1], node.named
        if node.name == "relu":
            layers.append((np.eye(len(bias)), np.zeros(len(bias))))
        elif node.name == "linear" and latest.ndim == 2 and latest.shape[1] == len(bias):
            matrix = array(given["weight"])
            layers[-1] = matrix @ weight, matrix @ bias + array(given["bias"])
        elif node.name == "batch_norm" and latest.ndim == 2 and given["running_var"]:
            scale = array(given["weight"], 1) / np.sqrt(array(given["running_var"]) + given["eps"])
            layers[-1] = (
                scale[:, None] * weight,
                scale * (bias - array(given["running_mean"])) + array(given["bias"]),
            )
        elif node.name not in _IDENTITIES:
            raise unsupported
        if max(len(layers[-1][1]), sum(len(bias) for _, bias in layers[:-1])) > _MOST_UNITS:
            raise Inapplicable(f"it is for networks with at most {_MOST_UNITS:,} hidden units")
        latest = node.outputs[0]
    # Comparing the outputs catches what the loop skipped, such as a residual connection.
    values = inputs.numpy()
    for number, (weight, bias) in enumerate(layers):
        values = (values.clip(0) if number else values) @ weight.T + bias
    outputs = subject(call)
    if trace.outputs != [latest] or not close(torch.from_numpy(values), _rows(outputs[0]).float()):
        raise unsupported
    return layers
