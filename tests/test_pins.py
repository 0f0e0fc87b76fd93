"""What must stay whole, and what `inspect` says about it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from battery import check_cut, check_trains
from nets import Net, ResidualNet, enlivened, mlp
from oracle import gap
from torch import nn

import secateurs as sec
from secateurs._graph.rules.operators import step

X = torch.randn(3, 4)


def around(function, **parts):
    def forward(m, x):
        return m.head(function(m, m.guarded(m.free(x).relu())))

    layers = {"free": nn.Linear(4, 16), "guarded": nn.Linear(16, 8), "head": nn.Linear(8, 2)}
    return Net(forward, **layers, **parts)


def row_of(name, model, inputs=X):
    (row,) = (r for r in str(sec.inspect(model, inputs)).splitlines() if r.startswith(f"{name} "))
    return row


PINS = {
    "no rule for the operator `renorm`": lambda m, x: x.renorm(2, 0, 1),
    "`cumsum` depends on their positions": lambda m, x: x.cumsum(1),
    "`softmax` makes them compete": lambda m, x: x.softmax(1),
    "leave torch": lambda m, x: x * float(np.max(x.tolist())),
    "`view` cannot follow": lambda m, x: x.view(-1, 8),
    "`div` cannot follow": lambda m, x: x / x.shape[1] ** 0.5,
    "`mul` ties them": lambda m, x: x * torch.arange(8.0),
    "relies on a number": lambda m, x: x * torch.tensor(float(x.shape[1])),
}


@pytest.mark.parametrize("reason", PINS)
def test_a_pin_has_its_reason_and_the_users_line(reason):
    model = around(PINS[reason])
    assert reason in (row := row_of("guarded", model))
    assert row.endswith(f"{__file__}:{PINS[reason].__code__.co_firstlineno}")
    assert check_cut(model, X).model.guarded.weight.shape == (8, 11)


def test_a_model_without_code_of_its_own_names_no_line():
    model = nn.Sequential(nn.Linear(4, 8), nn.Softmax(1), nn.Linear(8, 2))
    assert "`softmax` makes them compete" in (row := row_of("0", model))
    assert ".py:" not in row


def test_a_python_assertion_pins_only_its_channels():
    def insist(m, x):
        assert x.shape[1] == 8
        return x.relu()

    assert check_cut(around(insist), X).model.guarded.weight.shape == (8, 11)


def test_literal_offsets_are_noticed_even_if_the_example_is_all_zeros():
    def forward(m, x):
        x = m.free(x)
        both = torch.cat([m.left(x), m.right(x)], 1)
        return m.first(both[:, :4]) + m.second(both[:, 8:10]) + m.third(both)

    parts = {name: nn.Linear(4, 8, bias=False) for name in ("left", "right")}
    parts["free"] = nn.Linear(4, 4, bias=False)
    parts |= {"first": nn.Linear(4, 2), "second": nn.Linear(2, 2), "third": nn.Linear(16, 2)}
    model = Net(forward, **parts)
    assert gap(model, sec.prune(model, torch.zeros(1, 4), remove=0.1), X) < 1e-10


def test_a_head_that_runs_only_in_training_still_fits():
    def forward(m, x):
        features = m.body(x)
        return (m.head(features), m.auxiliary(features)) if m.training else m.head(features)

    model = Net(forward, body=mlp(4, 8, 8), head=nn.Linear(8, 2), auxiliary=nn.Linear(8, 2))
    assert "'auxiliary.weight' did not run" in row_of("body.2", model)
    check_trains(check_cut(model, X), X)


def test_a_literal_that_only_training_reaches():
    result = check_cut(around(lambda m, x: x.view(-1, 8) if m.training else x), X)
    assert result.model.guarded.weight.shape == (8, 11)
    check_trains(result, X)


def test_a_wrong_rule_cannot_make_a_wrong_model(monkeypatch):
    monkeypatch.setitem(step._RULES, "flip", lambda step: step.axes())
    step.rule_for.cache_clear()
    try:
        assert check_cut(around(lambda m, x: x.flip(1)), X).model.guarded.out_features == 8
    finally:
        step.rule_for.cache_clear()


def test_one_attribute_for_two_groups_ties_them():
    def forward(m, x):
        return m.head(m.second(m.first(x).view(-1, m.width).relu()).view(-1, m.width))

    layers = {"first": nn.Linear(4, 10), "second": nn.Linear(10, 10), "head": nn.Linear(10, 2)}
    assert check_cut(Net(forward, **layers, width=10), X).model.width == 7


def test_heads_are_told_from_an_equal_head_size():
    def forward(m, x):
        q, k, v = m.qkv(x).view(len(x), -1, 3, m.count, m.length).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v)
        return m.out(mixed.transpose(1, 2).flatten(2))

    model = Net(forward, length=4, count=4, qkv=nn.Linear(5, 48), out=nn.Linear(16, 2))
    small = check_cut(model, torch.randn(2, 4, 5)).model
    assert (small.count, small.length) == (2, 4)


def test_heads_are_told_from_an_equal_size_in_a_list_that_blocks_share():
    swin = pytest.importorskip("torchvision").models.SwinTransformer([2, 2], 32, [2], [4], [4, 4])
    block = check_cut(enlivened(swin), torch.randn(2, 3, 16, 16)).model.features[1][0]
    assert (block.attn.num_heads, block.attn.window_size) == (2, [4, 4])


def test_a_size_that_becomes_a_tensor_pins_only_the_channels_nearby():
    def scaled_similarity(m, x):
        return (x[:, None] @ x[..., None])[:, 0].expand(-1, 8) / torch.tensor(x.shape[1]).sqrt()

    assert check_cut(around(scaled_similarity), X).model.guarded.weight.shape == (8, 11)


def test_outputs_inputs_and_unread_heads_stay_whole():
    model = Net(lambda m, x: (m.used(x), m.unused(x))[0], used=mlp(4, 8, 3), unused=mlp(4, 8, 3))
    assert "output of the model" in row_of("used.2", model)
    assert "no layer reads them" in row_of("unused.2", model)
    assert "argmax" in row_of("net.2", Net(lambda m, x: m.net(x).argmax(1), net=mlp(4, 8, 3)))


def test_a_group_has_its_width_layers_and_cost():
    row = row_of("blocks.0.first.0", ResidualNet(), torch.randn(5, 3, 6, 6))
    _, width, macs, params, layers = (cell.strip() for cell in row.split("|"))
    assert (width, macs, params) == ("24", f"{2 * 24 * 24 * 9 * 36 / 1e3:.2f} k", "10.42 k")
    assert layers == "blocks.0.first.0 -> blocks.0.first.1, blocks.0.second.0"


@pytest.mark.parametrize(("remove", "left"), [(0, 10), (0.01, 9), (0.3, 7), (0.31, 6), (0.99, 1)])
def test_prune_rounds_up_and_keeps_the_largest_weights_as_they_are(remove, left):
    model = enlivened(mlp(4, 10, 2))
    model[0].weight.data = torch.tensor([3, 9, 1, 7, 5, 0, 8, 2, 6, 4.0])[:, None].repeat(1, 4)
    result = sec.prune(model, X, remove=remove)
    kept = (model[0].weight[:, 0] >= 10 - left).nonzero()[:, 0].tolist()
    assert torch.equal(result.model[2].weight, model[2].weight[:, kept])
    assert result.plan.kept.get("0.bias", {0: kept}) == {0: kept}
