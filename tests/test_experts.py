"""Mixtures of experts: the width of each expert, and whole experts."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from battery import check_reloads, check_trains
from nets import mlp, shrink, size
from torch import nn

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")

COUNT, WIDTH, INNER = 4, 8, 32


class Looped(nn.Module):
    """Expert modules that each see the rows routed to them."""

    def __init__(self):
        super().__init__()
        self.router, self.number = nn.Linear(WIDTH, COUNT), COUNT
        self.experts = nn.ModuleList(mlp(WIDTH, INNER, WIDTH) for _ in range(COUNT))

    def route(self, x):
        weights, chosen = self.router(x).topk(2)
        return weights.softmax(-1), chosen

    def forward(self, x):
        (weights, chosen), total = self.route(x), torch.zeros_like(x)
        for number in range(self.number):
            rows, slots = torch.where(chosen == number)
            if len(rows):
                total[rows] += weights[rows, slots, None] * self.experts[number](x[rows])
        return total


class AllRun(Looped):
    """Every expert sees every row, and the router only weighs them."""

    def forward(self, x):
        weights, chosen = self.route(x)
        gates = x.new_zeros(len(x), len(self.experts)).scatter(1, chosen, weights)
        return sum(gates[:, n, None] * expert(x) for n, expert in enumerate(self.experts))


class Stacked(Looped):
    """The experts are slices of two tensors."""

    def __init__(self):
        super().__init__()
        del self.experts
        self.up = nn.Parameter(torch.randn(COUNT, INNER, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(COUNT, WIDTH, INNER) / INNER**0.5)

    def forward(self, x):
        (weights, chosen), total = self.route(x), torch.zeros_like(x)
        for number in chosen.unique():
            rows, slots = torch.where(chosen == number)
            output = F.linear(F.linear(x[rows], self.up[number]).relu(), self.down[number])
            total.index_add_(0, rows, weights[rows, slots, None] * output)
        return total


class Grouped(Stacked):
    """The same through grouped matrix products."""

    def forward(self, x):
        weights, chosen = self.route(x)
        experts, order = chosen.flatten().sort()
        ends = experts.bincount(minlength=self.number).cumsum(0).int()
        hidden = F.grouped_mm(x[order // 2], self.up.mT, offs=ends).relu()
        output = F.grouped_mm(hidden, self.down.mT, offs=ends)[order.argsort()]
        return (weights[..., None] * output.unflatten(0, (-1, 2))).sum(1)


KINDS = [Looped, AllRun, Stacked, Grouped]


def mixture(kind, unused=()):
    block = kind()
    block.router.bias.data[list(unused)] = -50
    return nn.Sequential(block, nn.Linear(WIDTH, 3)).eval()


def error(small, model):
    x = torch.randn(500, WIDTH)
    return ((small(x) - model(x)).norm() / model(x).norm()).item()


@pytest.mark.parametrize("kind", KINDS)
def test_prune_narrows_every_expert_even_one_that_did_not_run(kind):
    model, x = mixture(kind, unused=[1]), torch.randn(6, WIDTH)
    result = sec.prune(model, x, remove=0.5)
    assert size(result.model) < 0.6 * size(model)
    masked = copy.deepcopy(model)
    for name, axes in result.plan.kept.items():
        for axis, kept in axes.items():
            slices = masked.get_parameter(name).data.movedim(axis, 0)
            slices[sorted(set(range(len(slices))) - set(kept))] = 0
    for each in (masked, result.model):
        each[0].router.bias.data.zero_()
    assert error(result.model, masked) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_shrink_removes_the_expert_that_is_never_chosen(kind, tmp_path):
    model, x = mixture(kind, unused=[1]), torch.randn(300, WIDTH)
    result = shrink(model, x, params=0.77)
    assert result.plan.kept["0.router.weight"] == {0: [0, 2, 3]}
    assert result.report.to_dict()["candidate"]["params"] == size(result.model)
    assert error(result.model, model) < 1e-3
    check_trains(result, x)
    check_reloads(result, mixture(kind), x, tmp_path)


@pytest.mark.parametrize("kind", [Looped, Grouped])
def test_each_expert_keeps_its_own_channels(kind):
    model = mixture(kind)
    for number in range(COUNT):
        down = model[0].down[number] if kind is Grouped else model[0].experts[number][2].weight
        down.data[:, torch.randperm(INNER)[: INNER // 2]] = 0
    result = shrink(model, torch.randn(600, WIDTH), params=0.55)
    assert error(result.model, model) < 1e-3


def test_the_router_keeps_as_many_experts_as_it_chooses():
    model = mixture(Looped, unused=[0, 1])
    model[0].router.bias.data[2] = -20
    assert len(shrink(model, torch.randn(100, WIDTH), params=0.2).model[0].experts) == 2


def test_experts_stay_if_the_code_fixes_their_number():
    class Fixed(Looped):
        def route(self, x):
            weights, chosen = self.router(x).view(len(x), COUNT).topk(2)
            return weights.softmax(-1), chosen

    model = mixture(Fixed, unused=[1])
    small = shrink(model, torch.randn(100, WIDTH), params=0.7).model
    assert len(small[0].experts) == COUNT and size(small) <= 0.7 * size(model)


def test_refitting_the_experts_lowers_the_error():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Looped(), Looped(), nn.Linear(WIDTH, 3)).eval()
    x = torch.randn(800, WIDTH)
    repaired = shrink(model, x, params=0.6).model
    with mock.patch("secateurs._fit.repair.refit.refit_experts"):
        unrepaired = shrink(model, x, params=0.6).model
    assert error(repaired, model) < 0.6 * error(unrepaired, model)


def qwen():
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3MoeConfig(
        vocab_size=32,
        hidden_size=16,
        moe_intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=4,
        num_experts=4,
        num_experts_per_tok=2,
    )
    return transformers.Qwen3MoeForCausalLM(config).eval()


def test_a_transformers_mixture_reopens_with_from_pretrained(tmp_path):
    model, ids = qwen(), torch.randint(32, (32, 6))
    model.model.layers[0].mlp.experts.down_proj.data[1] = 0
    small = shrink(model, {"input_ids": ids}, params=0.7, uniform=True).model
    assert size(small) <= 0.7 * size(model) and small.config.num_experts < 4
    small.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(ids).logits, small(ids).logits)


def test_a_mixture_trains_though_student_and_teacher_route_differently():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Looped(), nn.Linear(WIDTH, 3)).eval()
    small = shrink(model, torch.randn(200, WIDTH), params=0.4, steps=3).model
    assert size(small) <= 0.4 * size(model) and error(small, model) < 0.3


def test_inspect_counts_the_channels_of_one_expert():
    table = str(sec.inspect(mixture(Grouped), torch.randn(6, WIDTH)))
    assert f"{INNER} (4 x 8)" in table


def test_experts_stay_if_the_router_scores_are_an_output():
    model, x = mixture(Looped, unused=[1]), torch.randn(100, WIDTH)
    result = shrink(model, x, params=0.7, forward=lambda m, x: (m(x), m[0].router(x)))
    assert result.model[0].router(x).shape == (100, COUNT)
    assert size(result.model) <= 0.7 * size(model)


def test_experts_of_different_shapes_are_only_narrowed():
    model = mixture(Looped)
    model[0].experts[0] = mlp(WIDTH, 2 * INNER, WIDTH)
    small = shrink(model, torch.randn(200, WIDTH), params=0.7).model
    assert len(small[0].experts) == COUNT and size(small) <= 0.7 * size(model)
