"""Whole residual branches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from battery import check_onnx, check_reloads, check_trains
from nets import Block, Net, conv, enlivened, mlp, shrink, size
from torch import nn

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")


def blocks():
    layers = conv(3, 8), nn.ReLU(), Block(8), Block(8), Block(8), conv(8, 3)
    return nn.Sequential(*layers), torch.randn(80, 3, 4, 4), "3.second.1"


def inline():
    def forward(m, x):
        x = m.stem(x)
        x = x + m.down(F.gelu(m.up(m.norm(x))))
        return m.head(x + m.other(x))

    parts = {"norm": nn.LayerNorm(8), "up": nn.Linear(8, 16), "down": nn.Linear(16, 8)}
    model = Net(forward, stem=nn.Linear(5, 8), other=mlp(8, 16, 8), head=nn.Linear(8, 3), **parts)
    return model, torch.randn(200, 5), "down"


def encoder(silent):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.Linear(5, 8), nn.TransformerEncoder(layer, 2), nn.Linear(8, 3))
    return model, torch.randn(80, 4, 5), f"1.layers.1.{silent}"


MODELS = {
    "block": blocks,
    "inline": inline,
    "attention": lambda: encoder("self_attn.out_proj"),
    "feed_forward": lambda: encoder("linear2"),
}


def with_an_idle_branch(name):
    torch.manual_seed(0)
    model, data, last = MODELS[name]()
    enlivened(model)
    with torch.no_grad():
        for parameter in model.get_submodule(last).parameters():
            parameter *= 1e-4
    return model, data, last


@pytest.mark.parametrize("name", MODELS)
def test_an_idle_branch_goes_whole(name, tmp_path):
    model, data, last = with_an_idle_branch(name)
    result = shrink(model, data, params=0.6)
    assert f"{last}.weight" in result.plan.removed
    assert set(result.plan.removed) == model.state_dict().keys() - result.model.state_dict().keys()
    assert size(result.model) <= 0.6 * size(model)
    check_trains(result, data)
    check_reloads(result, with_an_idle_branch(name)[0], data, tmp_path, opset=20)
    check_onnx(result, data[:3], tmp_path)
    again = sec.prune(copy.deepcopy(result.model), data[:2])
    check_reloads(again, with_an_idle_branch(name)[0], data, tmp_path)


def test_removing_an_idle_branch_costs_nothing():
    model, data, _ = with_an_idle_branch("block")
    assert shrink(model, data, params=0.72).report.to_dict()["output_error"] < 1e-2


def test_a_protected_branch_stays():
    model, data, last = with_an_idle_branch("block")
    result = shrink(model, data, params=0.72, protect=last)
    assert not any(key.startswith("3.") for key in result.plan.removed)


def test_a_branch_whose_result_is_also_an_output_stays():
    def forward(m, x):
        x = m.stem(x)
        side = m.branch(x)
        return m.head(x + side), side

    model = Net(forward, stem=mlp(5, 8, 8), branch=mlp(8, 16, 8), head=nn.Linear(8, 3))
    with pytest.raises(sec.BudgetError) as caught:
        shrink(model, torch.randn(50, 5), params=1e-3)
    assert not caught.value.best.plan.removed
