"""Models whose hooks and functions refer to the model itself."""

import types
import weakref
from functools import partial

import pytest
import torch
from nets import mlp
from torch import nn

import secateurs as sec
from secateurs._data.models import own_copy
from secateurs._graph.verify.precision import without_tf32


class Tapped(nn.Module):
    """Reads a hidden activation, which `attach` arranges to have stored."""

    def __init__(self, attach):
        super().__init__()
        self.body, self.skip, self.features = mlp(6, 12, 4), nn.Linear(12, 4), []
        attach(self)

    def forward(self, x):
        return self.body(x) + self.skip(self.features.pop())


def hook(make):
    return lambda model: model.body[1].register_forward_hook(make(model))


def store(features, module, args, output):
    features.append(output)


def by_list(model):
    features = model.features
    return lambda module, args, output: features.append(output)


def by_builtin(model):
    append = model.features.append
    return lambda module, args, output: append(output)


def by_helper(model):
    def keep(output):
        model.features.append(output)

    return lambda module, args, output: keep(output)


def by_global(model):
    return eval("lambda module, args, output: net.features.append(output)", {"net": model})


def patched_forward(model):
    inner = model.body[1].forward

    def forward(self, x):
        model.features.append(inner(x))
        return model.features[-1]

    model.body[1].forward = types.MethodType(forward, model.body[1])


ATTACHED = {
    "closure": hook(lambda model: lambda module, args, output: model.features.append(output)),
    "default": hook(lambda model: lambda m, args, output, s=model: s.features.append(output)),
    "partial": hook(lambda model: partial(store, model.features)),
    "partial of a closure": hook(lambda model: partial(by_list(model))),
    "list": hook(by_list),
    "built-in method": hook(by_builtin),
    "helper": hook(by_helper),
    "global": hook(by_global),
    "patched forward": patched_forward,
}


@pytest.mark.parametrize("name", ATTACHED)
def test_functions_follow_the_copy(name):
    model, x = Tapped(ATTACHED[name]), torch.randn(5, 6)
    assert torch.equal(own_copy(own_copy(model))(x), model(x))
    small = sec.prune(model, x, remove=0.5).model
    assert small.skip.in_features == 6 and small(x).shape == (5, 4)
    assert model.features == [] and model.training


def test_a_hook_still_writes_to_the_users_own_list():
    model, seen = mlp(6, 12, 4), []
    model[1].register_forward_hook(lambda module, args, output: seen.append(len(output)))
    own_copy(model)(torch.randn(5, 6))
    assert seen == [5]


def test_a_copy_that_writes_to_the_original_is_refused():
    def by_weak_reference(model):
        reference = weakref.ref(model)
        return lambda module, args, output: reference().features.append(output)

    model = Tapped(hook(by_weak_reference))
    model.features.append(torch.zeros(12))
    with pytest.raises(sec.SecateursError, match="the copy writes to the original"):
        sec.prune(model, torch.randn(5, 6))


def test_a_copy_that_uses_the_originals_weights_is_refused():
    model = mlp(6, 12, 6)
    first = weakref.proxy(model[0])
    model.register_forward_hook(lambda module, args, output: first(output))
    with pytest.raises(sec.SecateursError, match=r"computes with the original's '0\."):
        sec.prune(model, torch.randn(5, 6))


def test_a_model_that_changes_its_weights_in_each_call_is_not_refused():
    def decay(module, args):
        module.bias.data.mul_(0.5)

    model = mlp(6, 12, 4)
    model[2].register_forward_pre_hook(decay)
    bias = model[2].bias.detach().clone()
    assert sec.prune(model, torch.randn(5, 6)).plan.kept
    assert torch.equal(model[2].bias, bias)


def test_tf32_is_off_during_a_check_and_comes_back(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with without_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32" and torch.backends.cudnn.allow_tf32
