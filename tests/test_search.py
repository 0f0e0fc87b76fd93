"""What the search decides between methods and precisions, and `methods="auto"`."""

from dataclasses import replace

import pytest
import torch
from machines import Machine
from nets import ResidualNet, enlivened, mlp, same_weights, shrink
from reduced import smooth_images
from search_trials import outcomes, pruning, resizing, summary

import secateurs as sec
from secateurs._methods.lowrank import LowRank


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    return Machine(monkeypatch)


def methods_of(result):
    return result.report.to_dict()["compression"]["methods"]


def test_auto_takes_int8_where_that_is_fast_enough_and_cuts_only_for_the_rest(capsys):
    model, x = mlp(32, 128, 128, 4), torch.randn(200, 32)
    enough = sec.shrink(model, x, speedup=2, methods="auto")
    assert "Collecting statistics" not in capsys.readouterr().err
    assert methods_of(enough) == ["int8"]
    assert same_weights(enough.model, model)
    assert enough.report.to_dict()["output_error"] < 0.03
    faster = sec.shrink(model, x, speedup=3, methods=["auto", "prune"], progress=False)
    assert {"prune", "lowrank"} & {*methods_of(faster)}
    assert "int8" in methods_of(faster)
    assert faster.report.to_dict()["speedup"] >= 3


def test_auto_leaves_out_what_the_target_or_the_budget_cannot_use():
    model, x = mlp(32, 64, 64, 4), torch.randn(100, 32)
    in_torch = shrink(model, x, speedup=2, methods="auto")
    counted = shrink(model, x, macs=0.5, methods="auto", target=sec.Target())
    assert {*methods_of(in_torch), *methods_of(counted)} <= {"prune", "lowrank"}


def test_measured_divergence_overrules_a_method_whose_predictions_flatter_it(monkeypatch):
    # Most hidden units are idle, so pruning is nearly free. Factoring alone is not.
    model, x = mlp(64, 96, 64), torch.randn(400, 64)
    model[0].bias.data[40:] = -100
    honest = LowRank.decisions

    def flattering(self, analysis):
        return [replace(each, losses=each.losses * 1e-9) for each in honest(self, analysis)]

    def error(methods):
        return shrink(model, x, params=0.4, methods=methods).report.to_dict()["output_error"]

    pruned, factored = error(["prune"]), error(["lowrank"])
    assert factored > 1.5 * pruned
    monkeypatch.setattr(LowRank, "decisions", flattering)
    assert error(["prune", "lowrank"]) < 1.1 * pruned


def test_a_stray_timing_of_the_uncut_int8_model_does_not_cause_a_cut(machine):
    machine.errors = {0: 2}
    model, x = mlp(32, 128, 128, 4), torch.randn(200, 32)
    result = sec.shrink(model, x, speedup=2.2, methods=("prune", "int8"), progress=False)
    assert methods_of(result) == ["int8"]


@pytest.mark.parametrize(("job", "most_excess"), [(resizing, 1.3), (pruning, 1.55)])
def test_on_a_noisy_machine_with_plateaus_it_comes_near_the_best_config(job, most_excess):
    """`python -m benchmarks simulation` runs many more seeds."""
    found = summary(outcomes(job, seeds=16, noise=0.1))
    assert found["mean excess loss"] < most_excess
    assert found["over 3% too slow"] <= 2 / 16


def test_a_budget_just_past_a_cliff_is_reported_with_what_lies_before_it():
    model, x = mlp(128, 128, 128), torch.randn(1000, 128)
    # Half of the units do nothing, and each of the others matters.
    model[0].weight.data, model[2].weight.data = torch.eye(128), torch.eye(128)
    model[0].bias.data.fill_(5), model[2].bias.data.fill_(-5)
    model[2].weight.data[:, 64:], model[2].bias.data[64:] = 0, 0

    def notes(speedup):
        return " ".join(shrink(model, x, speedup=speedup).report.to_dict()["notes"])

    assert "just past a cliff" in notes(2.08)
    assert "cliff" not in notes(1.8)


def test_a_large_model_is_pruned_only_on_request_and_its_report_says_which(monkeypatch, machine):
    monkeypatch.setattr("secateurs._fit.calibration.LARGE_MACS", 0)
    model, machine.by_macs = enlivened(ResidualNet(12)), True
    images = smooth_images(200)
    model.head.bias.data -= model(images).mean(0).detach()  # or a resize would lose nothing
    plain = shrink(model, images, speedup=1.5, methods="auto").report.to_dict()
    assert plain["compression"]["methods"] == ["resolution"]
    assert "Cutting weights was not tried" in " ".join(plain["notes"])
    pruned = shrink(model, images, speedup=1.5).report.to_dict()
    assert pruned["compression"]["methods"] == ["prune"] and pruned["budget_met"]
    assert "not tried" not in " ".join(pruned["notes"])
