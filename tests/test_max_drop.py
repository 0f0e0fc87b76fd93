"""`max_drop`: a steady estimate, a promise that holds on fresh data, and no unmeasured pass."""

import numpy as np
import pytest
import torch
from machines import Machine
from nets import mlp, shrink

import secateurs as sec
from secateurs._audit.drop import measure_drop
from secateurs._audit.expected_drop import steadier_drop
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._runtimes.onnxruntime.module import OnnxModule


@pytest.fixture(autouse=True)
def _machine(monkeypatch):
    Machine(monkeypatch)


def true_drop(probabilities, old, new):
    right = [probabilities.gather(1, each.argmax(1, keepdim=True)).mean() for each in (old, new)]
    return (right[0] - right[1]).item()


def both_estimates(old, new, labels):
    batches = [Batch(Call((old, new), {}), labels)]
    original, candidate = (lambda call: [call.args[0]]), (lambda call: [call.args[1]])
    counted = measure_drop(original, candidate, batches, None)
    return counted, steadier_drop(counted, original, candidate, batches)


@pytest.mark.parametrize("overconfidence", [0.3, 3])
def test_the_expected_drop_is_as_right_as_the_count_and_far_steadier(overconfidence):
    def draw(count):
        logits = 3 * torch.randn(count, 10)
        old, new = overconfidence * logits, overconfidence * (logits + 0.2 * torch.randn(count, 10))
        return logits.softmax(1), old, new

    truth, counts, estimates, covered = true_drop(*draw(400_000)), [], [], []
    for _ in range(60):
        probabilities, old, new = draw(436)
        counted, expected = both_estimates(old, new, torch.multinomial(probabilities, 1)[:, 0])
        counts.append(counted.drop)
        if expected:
            estimates.append(expected.drop)
            covered.append(abs(expected.drop - truth) < 1.96 * expected.standard_error)
    assert len(estimates) >= 57
    assert np.mean(estimates) == pytest.approx(truth, rel=0.1)
    assert np.std(estimates) < np.std(counts) / 4
    assert np.mean(covered) > 0.85


def test_labels_overrule_the_expected_drop_where_the_probabilities_mislead():
    # A tenth of the examples look like ties, but there the original is always right.
    old = 4 * torch.randn(1000, 4)
    labels = torch.multinomial(old.softmax(1), 1)[:, 0]
    old[:100], labels[:100] = torch.tensor([0.01, 0, -9, -9]), 0
    new = old.clone()
    new[:100, 1] = 0.02
    counted, expected = both_estimates(old, new, labels)
    assert (counted.drop, expected) == (0.1, None)


def noisy_classifier():
    """Its outputs are the true logits, from which the labels are drawn."""
    torch.manual_seed(0)
    model = mlp(16, 96, 96, 5).eval().requires_grad_(False)
    model[4].weight *= 40
    model[4].bias -= model(torch.randn(1000, 16)).mean(0)
    return model


def labelled(model, count, seed):
    torch.manual_seed(seed)
    x = torch.randn(count, 16)
    return x, torch.multinomial(model(x).softmax(1), 1)[:, 0]


def test_the_promise_holds_on_fresh_data_and_the_speed_varies_little():
    model, speedups = noisy_classifier(), []
    fresh = torch.randn(50_000, 16)
    for seed in range(4):
        result = shrink(model, labelled(model, 1400, seed), max_drop=0.02, max_examples=512)
        assert true_drop(model(fresh).softmax(1), model(fresh), result.model(fresh)) <= 0.02
        speedups.append(result.report.to_dict()["speedup"])
    assert 1.1 < min(speedups) > max(speedups) / 1.3


def test_label_noise_does_not_cost_a_precision_that_loses_nothing():
    model = noisy_classifier()
    (x, labels), options = labelled(model, 2000, 0), {"methods": ["int8"], "progress": False}
    quantized = sec.shrink(model, x[:200], eval_data=x[:2], speedup=2, **options)
    file = OnnxModule(quantized._artifact.exported.file, sec.Target())
    changed = torch.cat([*map(file, x.split(1))]).argmax(1) != model(x).argmax(1)
    # Each half of the held-out examples gets two changed predictions, both from right to wrong.
    labels[changed] = model(x[changed]).argmax(1)
    held = torch.cat([changed.nonzero()[:4, 0], (~changed).nonzero()[-400:, 0]])
    result = sec.shrink(
        model, x[:200], eval_data=(x[held], labels[held]), max_drop=0.002, **options
    )
    report = result.report.to_dict()
    assert report["compression"]["methods"] == ["int8"]
    assert report["expected_drop"] < 0.002 < report["drop"]


@pytest.mark.parametrize("other_budget", [{}, {"macs": 0.5}])
def test_a_drop_that_cannot_be_measured_is_refused_before_the_long_work(other_budget, monkeypatch):
    monkeypatch.setattr(
        "secateurs._train.shared_statistics.collect", lambda *_: pytest.fail("late")
    )
    model = noisy_classifier()
    x, labels = labelled(model, 800, 0)
    for data, metric, cause in [
        ((x, labels + 1), None, "label"),
        ((x, (labels + 1) % 5), None, "no better than guessing"),
        ((x, labels), "r2", "do not fit"),
        (x, lambda *_: float("nan"), "NaN"),
    ]:
        with pytest.raises(sec.SecateursError, match=f"max_drop cannot be measured.*{cause}"):
            shrink(model, data, max_drop=0.01, metric=metric, **other_budget)


def test_a_drop_that_is_not_a_number_misses_the_budget():
    def nan_once_cut(model, data):
        return 1.0 if model[0].out_features == 96 else float("nan")

    with pytest.raises(sec.BudgetError, match="cannot be measured") as caught:
        shrink(noisy_classifier(), torch.randn(99, 16), macs=0.1, max_drop=1, metric=nan_once_cut)
    assert caught.value.best.report.to_dict()["budget_met"] is False


def test_dynamic_int8_is_judged_at_the_timed_batch_size_and_worse_batches_are_named():
    model, (data, held) = mlp(16, 128, 4), (1.5 * torch.randn(2, 600, 16)).exp()
    result = sec.shrink(model, data, eval_data=held, speedup=2, methods=["int8"], progress=False)
    file = OnnxModule(result._artifact.exported.file, sec.Target())
    alone, together, expected = torch.cat([*map(file, held.split(1))]), file(held), model(held)
    errors = [((each - expected).norm() / expected.norm()).item() for each in (alone, together)]
    assert errors[1] > 2 * errors[0]
    for report in (result.report, sec.audit(model, file.file, held, progress=False)):
        assert report.to_dict()["output_error"] == pytest.approx(errors[0], rel=0.01)
        assert "in larger batches the outputs moved by" in str(report)
