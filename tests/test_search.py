"""What the search decides between methods and precisions, and `methods="auto"`."""

from dataclasses import replace

import pytest
import torch
from machines import Machine
from nets import mlp, same_weights, shrink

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
