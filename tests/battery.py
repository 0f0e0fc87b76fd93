"""The checks that every cut model must pass."""

import copy
import dataclasses
from contextlib import contextmanager, nullcontext
from unittest import mock

import onnxruntime
import pytest
import torch
from nets import same_weights, shrink, size
from oracle import gap, leaves, run

import secateurs as sec
from secateurs._data.models import own_copy
from secateurs._runtimes.protocol import ExportError


def check_cut(model, inputs, remove=0.3, at_least=0.0, tolerance=1e-5):
    before = copy.deepcopy(model)
    result = sec.prune(model, inputs, remove=remove)
    assert type(result.model) is type(model)
    assert same_weights(model, before)
    assert size(result.model) < size(model) * (1 - at_least)
    assert gap(model, result, inputs) < tolerance
    return result


def check_trains(result, inputs, training=True, rate=1e-2):
    model = copy.deepcopy(result.model).train(training)
    before = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    sum(
        each.float().square().mean() for each in run(model, inputs) if each.requires_grad
    ).backward()
    optimizer.step()
    moved = zip(model.parameters(), before.parameters(), strict=True)
    assert any(not torch.equal(new, old) for new, old in moved)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def check_reloads(result, fresh, inputs, folder, **options):
    result.save(folder, **options)
    with torch.no_grad():
        for parameter in fresh.parameters():
            parameter.normal_()
        expected = run(copy.deepcopy(result.model), inputs)
        actual = run(sec.load(folder, fresh), inputs)
    assert all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))


def check_onnx(result, inputs, folder):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    feed = zip(session.get_inputs(), leaves(inputs), strict=True)
    actual = session.run(None, {each.name: tensor.numpy() for each, tensor in feed})
    with torch.no_grad():
        expected = run(copy.deepcopy(result.model), inputs)
    for got, wanted in zip(actual, expected, strict=True):
        assert got == pytest.approx(wanted.numpy(), abs=1e-3 * wanted.abs().max().item())


@contextmanager
def without_onnx():
    """The export takes nearly all the time of a save."""
    refusal = mock.patch(
        "secateurs._runtimes.onnxruntime.artifact.export", side_effect=ExportError("Left out.")
    )
    with refusal, pytest.warns(UserWarning, match="no model.onnx"):
        yield


def check_everything(build, folder, at_least, training=True, exports=True):
    model, inputs = build()
    result = check_cut(model, inputs, at_least=at_least)
    check_trains(result, inputs, training)
    with nullcontext() if exports else without_onnx():
        check_reloads(result, build()[0], inputs, folder)
    if exports:
        check_onnx(result, inputs, folder)
    return result


def like(inputs):
    """Other inputs of the same kind."""
    if isinstance(inputs, dict):
        return {key: like(value) for key, value in inputs.items()}
    if dataclasses.is_dataclass(inputs):
        return type(inputs)(**like(vars(inputs)))
    if isinstance(inputs, tuple):
        return tuple(map(like, inputs))
    if inputs.is_floating_point():
        return torch.randn_like(inputs)
    return torch.randint_like(inputs, inputs.min(), inputs.max() + 1)


# The share of a cut's output error that may remain after the repair. Random weights and random
# inputs leave some models with little that the remaining channels can predict.
_MOST_REMAINING = 0.6
_HARDER_TO_REPAIR = {
    **dict.fromkeys(["cnn_then_lstm", "einsum_attention", "linear_to_map"], 0.75),
    **dict.fromkeys(["computed_weights", "grouped_query_attention", "layer_scale"], 0.75),
    **dict.fromkeys(["grouped_transposed_conv", "hardcoded_view", "pixel_shuffle"], 0.85),
    **dict.fromkeys(["self_concat", "shared_module", "weight_norm_conv"], 0.85),
    **dict.fromkeys(["3d", "dual_rnn", "group_norm", "padded_shortcut"], 0.9),
    **dict.fromkeys(["flatten_linear", "fused_swiglu", "written_into_a_buffer"], 0.97),
}


@torch.no_grad()
def _outputs(model, examples):
    model = own_copy(model)  # deepcopy refuses some computed weights
    outputs = (each for inputs, _ in examples for each in run(model, inputs))
    return torch.cat([each.flatten() for each in outputs if each.is_floating_point()])


def check_repair(model, inputs, params=0.6, name=None):
    """On unseen inputs, the refit must remove much of the error of the same cut without it."""
    data = [(like(inputs), None) for _ in range(150)]
    options, unseen = {"params": params, "eval_data": data[:4]}, data[:24]
    repaired = shrink(model, data[24:], **options)
    fits = dict.fromkeys(["_refit_layer", "_force_original_states"], mock.DEFAULT)
    with mock.patch.multiple("secateurs._fit.repair.refit", **fits):
        unrepaired = shrink(model, data[24:], **options)
    assert repaired.plan.kept == unrepaired.plan.kept
    expected = _outputs(model, unseen)
    errors = [expected.dist(_outputs(each.model, unseen)) for each in (repaired, unrepaired)]
    assert errors[0] < _HARDER_TO_REPAIR.get(name, _MOST_REMAINING) * errors[1], errors
    return repaired
