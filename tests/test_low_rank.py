import json

import numpy as np
import pytest
import torch
from machines import Machine, time_layers_by
from nets import Net, mlp, same_weights, shrink, size
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import secateurs as sec
from secateurs._fit.spectra import ranks_above, truncated
from secateurs._graph.surgery.factored import Factored, can_factor, swap_in_factors

pytestmark = pytest.mark.usefixtures("quick_timing")

LOW_RANK = {"methods": ("lowrank",)}


def factored(model):
    return {name for name, each in model.named_modules() if isinstance(each, Factored)}


def test_fisher_weighted_svd_on_the_worked_example():
    weight, ones = torch.tensor([[2.0, 1], [1, 2]]), torch.ones(2)
    for scale in (1, 7):
        found = truncated(weight, 1, scale * torch.tensor([3.0, 1]), ones)
        assert found.flatten().tolist() == pytest.approx([1.9432, 1.6147, 1.1002, 0.9143], abs=1e-4)
    assert (truncated(weight, 1, ones, ones) - weight).square().sum() == pytest.approx(1, abs=1e-5)


def test_the_weighted_error_is_that_of_the_dropped_singular_values():
    weight, inputs, outputs = torch.randn(5, 7), torch.rand(7, 7).tril(), torch.rand(5, 5).tril()
    outputs += torch.eye(5)
    error = outputs.T @ (truncated(weight, 2, inputs, outputs) - weight) @ inputs
    dropped = torch.linalg.svdvals(outputs.T @ weight @ inputs)[2:]
    assert torch.isclose(error.square().sum(), dropped.square().sum(), rtol=1e-4)


def test_welore_on_the_worked_example():
    spectra = [np.array([10, 1, 0.5, 0.1]), np.array([4, 3.5, 3, 2.5])]
    assert ranks_above(spectra, [(4, 4)] * 2, 0.175) == [1, None]
    assert ranks_above([100 * each for each in spectra], [(4, 4)] * 2, 0.175) == [1, None]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(6, 4), (2, 3, 6)),
        (Conv1D(4, 6), (2, 3, 6)),
        (nn.Conv1d(3, 4, 3, dilation=2, padding="same", bias=False), (2, 3, 9)),
        (nn.Conv2d(3, 4, (3, 2), 2, 1, padding_mode="reflect"), (2, 3, 7, 7)),
    ],
)
def test_full_rank_gives_the_layer_back(layer, shape):
    model, x = nn.Sequential(layer), torch.randn(shape)
    assert can_factor(layer)
    swap_in_factors(model, {"0": 4}, keep_values=True)
    assert torch.allclose(model(x), layer(x), atol=1e-5)
    assert torch.allclose(model[0].weight, layer.weight, atol=1e-5)


def test_inputs_that_lie_in_a_subspace_are_found_where_plain_svd_fails():
    model, x = mlp(64, 64, 2), torch.randn(600, 6) @ torch.randn(6, 64) + 1

    def error(result):
        return (result.model(x[500:]) - model(x[500:])).std() / model(x).std()

    result = shrink(model, x[:500], params=0.3, **LOW_RANK)
    assert size(result.model) <= 0.3 * size(model)
    assert result.plan.kept == {}
    assert error(result) < 0.1 < error(sec.prune(model, x, remove=0.7, **LOW_RANK))


def test_a_pruned_and_factored_model_counts_trains_saves_and_loads(trained, tmp_path):
    model, images, labels = trained
    result = shrink(model, images[:200], macs=0.15, methods=("prune", "lowrank"))
    report = result.report.to_dict()
    assert factored(result.model) == set(report["compression"]["factored"]) != set()
    assert (result.model(images).argmax(1) == labels).float().mean() > 0.85
    with FlopCounterMode(display=False) as counter:
        result.model(images[:1])
    assert counter.get_total_flops() // 2 == report["candidate"]["macs"]
    assert report["candidate"]["macs"] <= 0.15 * report["original"]["macs"]
    result.model(images).sum().backward()
    assert all(each.grad is not None for each in result.model.parameters())

    again = sec.prune(result.model, images[:2], remove=0.2)
    again.save(tmp_path)
    assert json.loads((tmp_path / "plan.json").read_text())["format"] == 2
    assert same_weights(sec.load(tmp_path, model), again.model)


def test_layers_that_are_protected_tied_or_applied_by_hand_stay_whole():
    def function(net, x):
        return net.free(net.kept(net.twin(net.tied(x @ net.by_hand.weight))))

    model = Net(
        function, **{n: nn.Linear(32, 32) for n in ("by_hand", "tied", "twin", "kept", "free")}
    )
    model.twin.weight = model.tied.weight
    result = sec.prune(model, torch.randn(2, 32), protect="kept", **LOW_RANK)
    assert factored(result.model) == {"free"}
    assert size(result.model.free) <= 0.7 * 32 * 32 + 32
    with pytest.raises(sec.SecateursError, match="'lowrank' needs a linear layer"):
        sec.prune(model, torch.randn(2, 32), protect=["kept", "free"], **LOW_RANK)


@pytest.mark.parametrize(("fixed_ms", "pays"), [(0.01, True), (100, False)])
def test_a_layer_is_factored_for_time_only_if_two_are_faster(monkeypatch, fixed_ms, pays):
    Machine(monkeypatch)
    time_layers_by(monkeypatch, lambda each: fixed_ms + 1e-4 * each.inputs * each.outputs)
    with pytest.raises(sec.BudgetError) as caught:
        shrink(mlp(128, 128, 2), torch.randn(50, 128), speedup=1000, **LOW_RANK)
    assert ("0" in factored(caught.value.best.model)) == pays


def test_a_layer_of_low_rank_is_factored_at_exactly_that_rank():
    model, x = nn.Sequential(nn.Linear(256, 256, bias=False)), torch.randn(1000, 256)
    model[0].weight.data = torch.randn(256, 27) @ torch.randn(27, 256) / 80
    small = shrink(model, x, params=27.5 / 128, **LOW_RANK).model
    assert size(small) == 27 * 512
    assert torch.allclose(small(x), model(x), atol=1e-3)
