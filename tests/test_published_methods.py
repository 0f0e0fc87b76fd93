import copy
from unittest import mock

import numpy as np
import pytest
import torch
from nets import blobs, enlivened, mlp, same_weights, shrink
from scipy.stats import spearmanr
from torch import nn
from torch.nn.utils import prune as torch_prune

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._graph.analysis import analyse
from secateurs._methods.repair import Repaired
from secateurs._papers.criteria import CRITERIA
from secateurs._papers.criteria.activations import activation_scores
from secateurs._papers.criteria.blend import agreement, blend, scaled
from secateurs._papers.criteria.weights import BY_WEIGHTS
from secateurs._papers.schedules import SCHEDULES
from secateurs._papers.schedules.cost_targets import CostTargets
from secateurs._papers.schedules.fade import fading
from secateurs._papers.schedules.gator import drawn_gates
from secateurs._papers.schedules.slimming import soft_mask
from secateurs._papers.units import find_units
from secateurs._papers.weight_masks import by_magnitude
from secateurs._search.polynomial import Cost, Length
from secateurs._search.solver import LossCurve

pytestmark = pytest.mark.usefixtures("quick_timing")

SCORES = {
    "l1": [3, 4, 1, 2.5],
    "l2": [3, 2.8284, 1, 1.8028],
    "fpgm": [9.6703, 9.0819, 8.0909, 11.5744],
    "fermat": [2.2253, 1.7073, 0.9370, 2.9024],
}


def four_filters():
    model = mlp(2, 4, 2)
    model[0].weight.data = torch.tensor([[3, 0], [2, 2], [0, 1], [-1, -1.5]])
    model[0].bias.data.zero_()
    return model


@pytest.mark.parametrize("name", SCORES)
def test_criteria_score_the_filters(name):
    model, x = four_filters(), torch.ones(1, 2)
    analysis = analyse(model, Call((x,), {}))
    scores = BY_WEIGHTS[name](find_units(analysis), analysis.tensors)
    assert scores == pytest.approx(SCORES[name], abs=2e-4)
    kept = sec.prune(model, x, remove=0.5, criterion=name).plan.kept["0.weight"][0]
    assert kept == sorted(np.argsort(SCORES[name])[2:])


class Transposing(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs))

    def forward(self, x):
        return x.movedim(1, -1) @ self.weight.T


@pytest.mark.parametrize(
    "reader",
    [
        lambda: nn.Conv2d(8, 3, 3),
        lambda: nn.ConvTranspose2d(8, 3, 3),
        lambda: nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 3, 1)),
        lambda: nn.Conv2d(8, 4, 3, groups=2),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(8 * 25, 3)),
        lambda: Transposing(8, 3),
    ],
)
def test_a_closed_gate_equals_a_cut_and_readers_are_not_filters(reader):
    model, x = nn.Sequential(nn.Conv2d(2, 8, 1), nn.ReLU(), reader()), torch.randn(2, 2, 5, 5)
    units = find_units(analyse(model, Call((x,), {})))
    last = [name for name, each in model.named_parameters() if each.ndim > 1][-1]
    assert [place.name for place in units.readers] == [last]
    assert last not in [place.name for place in units.filters]

    result = sec.prune(model, x, remove=0.5, criterion="l1")
    gates = torch.zeros(units.count)
    gates[units.filters[0].units[result.plan.kept["0.weight"][0]]] = 1
    weight = model.get_parameter(last)
    weight.data *= units.readers[0].spread(gates, weight, 1)
    assert torch.allclose(model(x), result.model(x), atol=1e-5)


def test_activation_criteria_see_a_silent_unit():
    call = Call((torch.rand(200, 2) + 0.1,), {})
    analysis = analyse(four_filters(), call)
    scores = activation_scores(analysis, find_units(analysis), [call])
    assert scores["apoz"].tolist() == [1, 1, 1, 0]
    assert scores["entropy"][3] == 0 < scores["entropy"][2] < scores["entropy"][0]


@pytest.mark.parametrize(("name", "tensor"), [("gamma", "weight"), ("beta", "bias")])
def test_norm_criteria_go_by_the_norm(name, tensor):
    model = enlivened(nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)))
    kept = sec.prune(model, torch.ones(2, 3), remove=0.5, criterion=name).plan.kept["0.weight"][0]
    assert kept == sorted(getattr(model[1], tensor).abs().topk(4).indices.tolist())


def test_agreement_and_blending():
    scores = np.array([SCORES[name] for name in ("l1", "l2", "fpgm")])
    assert agreement(scores)[0] == pytest.approx([1, 0.8, 0.2])
    wanted = scaled(scores)[[0, 2]].mean(0)
    assert wanted == pytest.approx([0.56, 0.6422, 0, 0.75], abs=1e-4)

    def loss(found):
        return np.abs(found - wanted).sum()

    np.random.seed(0)
    assert loss(blend([scores], loss, generations=20)) < min(map(loss, scaled(scores))) / 2
    single = blend([scores], loss, clusters=1)
    assert any((single.argsort() == each.argsort()).all() for each in scores)


def test_criteria_keep_the_widths_and_change_the_units(trained):
    model, images, _ = trained
    results = [
        shrink(model, images[:80], macs=0.5, criterion=each)
        for each in (None, "fpgm", "entropy", "taylor_gamma")
    ]
    assert len({str([p.shape for p in each.model.parameters()]) for each in results}) == 1
    assert len({str(each.plan.kept) for each in results}) == 4


def test_a_blend_keeps_the_widths_and_reports_how_its_criteria_agree():
    model, x = mlp(5, 24, 3), torch.randn(80, 5)
    few = {"blend": {"population": 2, "generations": 2}}
    default, blended = (shrink(model, x, macs=0.5, criterion=each) for each in (None, few))
    assert blended.model[0].out_features == default.model[0].out_features
    with torch.no_grad():
        filters = model[0].weight
        scores = {
            "l1": filters.abs().sum(1),
            "l2": filters.norm(dim=1),
            "fpgm": torch.cdist(filters, filters).sum(1),
        }
    expected = spearmanr(torch.stack([*scores.values()]), axis=1).statistic
    reported = np.array(blended.report.to_dict()["criteria_agreement"]["spearman"])
    rows = [CRITERIA.index(name) for name in scores]
    assert reported[np.ix_(rows, rows)] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_meets_the_budget_and_keeps_the_accuracy(schedule, trained):
    model, *test = trained
    options = {"eval_data": tuple(test), "max_examples": 64, "steps": 100, "schedule": schedule}
    result = shrink(model, blobs(1400)[0][:800], macs=0.4, **options)
    report = result.report.to_dict()
    assert 0.3 < report["candidate"]["macs"] / report["original"]["macs"] <= 0.4
    assert report["drop"] < 0.05 and report["training"]["steps"] == 100
    assert not result.plan.removed


def test_a_schedule_with_too_few_steps_to_recover_gets_the_repair(trained):
    model, images, _ = trained
    options = {"macs": 0.3, "eval_data": images[300:], "steps": 2, "schedule": "halp"}
    repaired = shrink(model, images[:300], **options).model
    with mock.patch("secateurs._api.extensions.repair", lambda x, *_: Repaired(x, *x.applied())):
        only_cut = shrink(model, images[:300], **options).model
    errors = [(x(images[300:]) - model(images[300:])).square().mean() for x in (repaired, only_cut)]
    assert errors[0] < errors[1] / 2


def test_the_knapsack_keeps_the_most_saliency():
    cost = Cost([(3, [Length(0, ((0, 1),))]), (2, [Length(0, ((1, 1),))])], 2)
    cost = cost.with_charges({0: np.array([0, 1, 2, 2])})
    menus, scores = [LossCurve(np.arange(1, 4), np.zeros(3))] * 2, np.array([9.0, 5, 4, 8, 7, 1])
    for budget, value in ((8, 26), (7, 24), (10, 33)):
        goal = CostTargets(menus, np.eye(2, dtype=int), [(cost, budget)], scores > 0)
        assert scores[goal.best(scores, 1)].sum() == value


def test_the_mean_slope_of_a_gate():
    for logit, slope in ((0.0, 1 / 6), (5.2933, 0.01699)):
        logits = torch.full((200_000,), logit, requires_grad=True)
        (gates := drawn_gates(logits)[0]).sum().backward()
        assert set(gates.tolist()) == {0, 1}
        assert gates.mean().item() == pytest.approx(1 / (1 + np.exp(-logit)), abs=0.005)
        assert logits.grad.mean().item() == pytest.approx(slope, rel=0.02)


def test_fading_and_soft_masks():
    found = torch.stack([fading(epoch, torch.tensor([0, 0.5])) for epoch in (1, 2, 3)])
    assert found.T.flatten() == pytest.approx([0.13534, 0.01832, 0, 1, 0.22313, 0.0302], abs=1e-5)
    assert soft_mask(np.array([1, 0.9, 0.06, -0.04])).tolist() == [1, 1, 0.1, 0.1]


def test_a_floor_keeps_every_layer_alive():
    weights = {"a": torch.tensor([9.0, 8, 7, 6]), "b": torch.tensor([0.3, 0.2, 0.1])}
    for least, counts in ((0, [4, 0]), (1, [3, 1])):
        masks = by_magnitude(weights, 3 / 7, floor=least / 7)
        assert [mask.sum() for mask in masks.values()] == counts
    with pytest.raises(sec.SecateursError, match="too few for 3 in every layer"):
        by_magnitude(weights, 3 / 7, floor=3 / 7)


def test_weight_masks_agree_with_torch_and_claim_no_speed(tmp_path):
    expected = copy.deepcopy(model := mlp(20, 50, 10))
    layers = [(expected[n], "weight") for n in (0, 2)]
    torch_prune.global_unstructured(layers, torch_prune.L1Unstructured, amount=0.9)
    result = sec.prune(model, torch.ones(1, 20), remove=0.9, criterion={"weights": {"floor": 0}})
    assert all(torch.equal(result.model[n].weight, expected[n].weight) for n in (0, 2))
    report = result.report.to_dict()
    assert "speedup" not in report and "no faster" in str(result.report)
    assert report["candidate"]["compressed_size_mb"] < report["original"]["compressed_size_mb"] / 2
    result.save(tmp_path / "masked")
    assert same_weights(sec.load(tmp_path / "masked", model), result.model)


def test_cupnet_connects_only_near_points():
    criterion = {"cupnet": {"coordinates": [0, 1, 2, 3], "radius": 1}}
    model = sec.prune(mlp(2, 4, 4, 3), torch.ones(1, 2), criterion=criterion).model
    assert torch.equal(model[2].weight != 0, torch.ones(4, 4).triu(-1).tril(1).bool())
    assert model[0].weight.all() and model[4].weight.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "l3"}, "no criterion 'l3'"),
        ({"criterion": "weights"}, "Use it in prune"),
        ({"schedule": "halp"}, "needs steps above 0"),
        ({"schedule": "halp", "steps": 4, "criterion": "l1"}, "criterion of its own"),
        ({"schedule": "slimming", "steps": 4}, "needs a model with norms"),
    ],
)
def test_what_does_not_go_together_is_named(options, message):
    with pytest.raises(sec.SecateursError, match=message):
        shrink(mlp(4, 16, 2), torch.randn(40, 4), macs=0.5, **options)
