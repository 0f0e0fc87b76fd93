import json

import pytest
import torch
from machines import Machine
from nets import Block, Net, blobs, conv, mlp, same_weights, shrink, size
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")


def macs(model, example):
    with FlopCounterMode(display=False) as counter:
        model(example[:1])
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("share", [0.8, 0.5, 0.2])
def test_counted_budgets_hold_and_are_used_up(trained, share):
    model, images, _ = trained
    result = shrink(model, images[:100], macs=share)
    assert share - 0.03 < macs(result.model, images) / macs(model, images) <= share
    assert result.report.to_dict()["candidate"]["macs"] == macs(result.model, images)
    result = shrink(model, images[:100], params=share)
    assert share - 0.03 < size(result.model) / size(model) <= share


def test_a_budget_in_macs_prefers_fewer_blocks_to_thinner_ones_that_lose_as_much(monkeypatch):
    blocks, head = [Block(16) for _ in range(8)], [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model, images = nn.Sequential(conv(3, 16), *blocks, *head, nn.Linear(16, 6)), blobs(200)[0]
    fast = shrink(model.eval(), images, macs=0.3).model
    monkeypatch.setattr("secateurs._methods.faster_cuts._MOST_LOSS", 0)
    plain = shrink(model, images, macs=0.3).model
    layers = [sum(isinstance(x, nn.Conv2d) for x in each.modules()) for each in (fast, plain)]
    assert layers[0] < layers[1]
    assert 0.27 < macs(fast, images) / macs(model, images) <= 0.3


def test_all_budgets_hold_together(trained):
    model, images, _ = trained
    small = shrink(model, images[:100], macs=0.9, params=0.4).model
    assert macs(small, images) <= 0.9 * macs(model, images)
    assert size(small) <= 0.4 * size(model)


@pytest.mark.parametrize(
    ("runtime", "file"), [("onnxruntime", "model.onnx"), ("torch", "model.safetensors")]
)
def test_size_is_that_of_the_deployed_file(runtime, file, tmp_path):
    result = shrink(
        mlp(8, 128, 128, 3), torch.randn(100, 8), size_mb=0.03, target=sec.Target(runtime=runtime)
    )
    result.save(tmp_path)
    on_disk = (tmp_path / file).stat().st_size
    assert 27_000 < on_disk <= 30_000
    assert (
        json.loads((tmp_path / "report.json").read_text())["candidate"]["size_mb"] == on_disk / 1e6
    )


def test_a_budget_that_already_holds_changes_nothing(trained):
    model, images, _ = trained
    assert same_weights(
        shrink(model, images[:50], macs=1, size_mb=100, latency_ms=1e6).model, model
    )


@pytest.fixture
def machine(monkeypatch):
    """A machine that takes 3 ms a call, and 7 more for the original's weights."""
    return Machine(monkeypatch, fixed_ms=3)


with torch.random.fork_rng():
    torch.manual_seed(0)
    WIDE = mlp(8, 512, 512, 3), torch.randn(60, 8)


@pytest.mark.parametrize("budget", [{"speedup": 2}, {"latency_ms": 5}])
def test_the_cut_is_corrected_until_the_measurement_holds(machine, budget):
    result = shrink(*WIDE, **budget)
    assert 2 <= result.report.to_dict()["speedup"] <= 2.2
    assert machine.timed[-1].model is result.model
    assert all(layer.out_features % 4 == 0 for layer in result.model[:-1:2])


@pytest.mark.parametrize("exponent", [0.1, 0.2, 0.3])
def test_a_draft_that_is_far_too_deep_does_not_become_the_result(machine, exponent):
    machine.curve = lambda share: share**exponent
    assert 1.2 <= shrink(*WIDE, speedup=1.2).report.to_dict()["speedup"] <= 1.2 * 1.25


@pytest.mark.parametrize("slow_timings", [1, 3])
def test_a_final_timing_that_misses_is_taken_again_and_never_reported_as_met(machine, slow_timings):
    first = shrink(*WIDE, speedup=2)
    machine.errors = {2 * len(machine.timed) - 1 + n: 1.1 for n in range(slow_timings)}
    second = shrink(*WIDE, speedup=2)
    assert second.report.to_dict()["speedup"] >= 2
    assert (size(second.model) < size(first.model)) == (slow_timings == 3)


@pytest.mark.parametrize(
    "budget", [{"speedup": 5}, {"latency_ms": 1}, {"macs": 1e-6}, {"size_mb": 1e-6}]
)
def test_an_unreachable_budget_carries_the_closest_result(machine, budget):
    with pytest.raises(sec.BudgetError, match=f"{next(iter(budget))}=.* was asked") as caught:
        shrink(*WIDE, **budget)
    best = caught.value.best
    assert best.model[0].out_features <= 4
    assert best.report.to_dict()["budget_met"] is False
    assert len({id(each.model) for each in machine.timed}) <= 6


@pytest.mark.parametrize("error", [0.35, 2.5])
@pytest.mark.parametrize("number", [0, 1])
def test_one_stray_timing_leaves_the_result_just_as_close_to_the_budget(machine, number, error):
    machine.errors = {number: error}
    result = shrink(*WIDE, speedup=2)
    true_speedup = machine.true_speedup(size(result.model) / size(WIDE[0]))
    assert 2 <= true_speedup == pytest.approx(result.report.to_dict()["speedup"])
    assert true_speedup <= 2.2


def test_a_budget_beyond_the_layers_share_of_the_time_is_foreseen(machine, capsys):
    with pytest.raises(sec.BudgetError):
        shrink(*WIDE, speedup=20, progress=True)
    said = capsys.readouterr().err
    assert said.index("best speed-up within reach") < said.index("Collecting statistics")


def test_the_target_says_what_is_timed(trained):
    model, images, _ = trained
    for options, inputs in [
        ({"batch_size": 5}, "[5, 3, 6, 6]"),
        ({"inputs": torch.randn(1, 3, 9, 9)}, "[1, 3, 9, 9]"),
    ]:
        target = sec.Target(runtime="torch", threads=1, **options)
        timed = shrink(model, images[:50], macs=0.5, target=target).report.to_dict()["target"]
        assert inputs in timed["inputs"]
        assert timed["threads"] == 1


def test_a_model_that_does_not_export(tmp_path):
    def forward(self, x):
        return self.net(torch.tensor([sorted(row) for row in x.tolist()]))

    model, x = Net(forward, net=mlp(8, 16, 3)), torch.randn(50, 8)
    with pytest.raises(sec.SecateursError, match="runtime='torch'"):
        shrink(model, x, speedup=2, target=None)
    result = shrink(model, x, macs=0.5, target=None)
    assert result.report.to_dict()["target"]["runtime"] == "torch"
    result.save(tmp_path)
    assert same_weights(sec.load(tmp_path, model), result.model)
