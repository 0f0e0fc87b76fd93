import numpy as np
import pytest
import torch
from nets import mlp, size
from shapes import SHAPES
from shared import shared_cases
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import secateurs as sec
from secateurs._api.analysed import analyse_inputs
from secateurs._methods.costs import counts
from secateurs._methods.costs.terms import CostTerms, group_effects


def by_width(analysis):
    return CostTerms(analysis, group_effects(analysis))


def test_macs_and_their_slopes_in_two_convolutions():
    layers = nn.Conv2d(3, 4, 3, 1, 1), nn.Conv2d(4, 8, 3, 2, 1), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 10))
    macs = counts.macs(by_width(analyse_inputs(model, torch.randn(2, 3, 8, 8), None, None)))
    assert macs(np.array([4, 8])) == 11_600
    assert macs.slopes(np.array([4, 8])).tolist() == [2880, 586]
    assert macs(np.array([2, 4])) == 4648


def test_resnet_50_has_37_groups():
    model = pytest.importorskip("torchvision").models.resnet50()
    assert "Groups that can be cut: 37." in str(sec.inspect(model, torch.randn(1, 3, 64, 64)))


def test_the_macs_of_resnet_56_at_full_and_half_width():
    model = shared_cases("cifar_resnet").ResNet(56)
    report = sec.prune(model, torch.randn(1, 3, 32, 32), remove=0.5).report.to_dict()
    assert (report["original"]["macs"], report["candidate"]["macs"]) == (125_485_696, 31_482_176)


@pytest.mark.parametrize("name", SHAPES)
def test_the_predicted_parameters_are_those_of_the_cut_model(name):
    analysis = analyse_inputs(*SHAPES[name](), None, None)
    widths = (analysis.coupling.widths + 1) // 2
    kept = analysis.coupling.keeping([np.arange(n) for n in analysis.coupling.widths], widths)
    assert counts.parameters(by_width(analysis))(widths) == size(analysis.unrepaired(kept))


def test_macs_are_for_one_example():
    model, x = mlp(8, 16, 3), torch.randn(5, 7, 8)
    with FlopCounterMode(display=False) as counter:
        model(x[:1])
    assert sec.prune(model, x).report.to_dict()["original"]["macs"] == counter.get_total_flops() / 2
