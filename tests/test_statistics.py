"""The audit's formulas, against worked examples, other libraries and simulation."""

import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from torchmetrics.functional.classification import multiclass_calibration_error

from secateurs._audit.metrics import calibration, paired
from secateurs._audit.metrics.fairness import between_group_index
from secateurs._audit.metrics.lipschitz import lipschitz_bracket
from secateurs._audit.metrics.named import METRICS, POSITIVE_F1
from secateurs._audit.metrics.significance import harm_p_value, holm


def near(expected, within=1e-5):
    return pytest.approx(expected, abs=within)


def outcomes(count, lost, gained):
    before, after = np.ones(count), np.ones(count)
    after[:lost], before[lost : lost + gained] = 0, 0
    return paired.paired_outcomes(before, after)


def test_the_score_interval_and_its_verdicts():
    close_call = outcomes(1000, 30, 15)
    assert 2 * harm_p_value(30, 15) == near(0.035698)
    assert paired.score_statistic(30, 15, 1000, 0.01) == near(0.75542)
    assert close_call.interval == near((0.001932, 0.029088))
    assert close_call.drop + 1.959964 * close_call.standard_error == near(0.028115)
    assert paired.verdict(close_call, 0.01) == "undecided"
    assert paired.verdict(close_call, 0.001) == "fail"
    significant_but_small = outcomes(10_000, 150, 100)
    assert 2 * harm_p_value(150, 100) == near(0.001883)
    assert significant_but_small.bounds[1] == near(0.007637)
    assert paired.verdict(significant_but_small, 0.01) == "pass"


def test_without_flips_few_examples_still_prove_nothing():
    assert outcomes(100, 0, 0).interval == near((-0.036993, 0.036993))
    assert harm_p_value(0, 0) == 1
    assert paired.examples_needed(outcomes(100, 0, 0), 0.01) == 268
    assert [paired.verdict(outcomes(n, 0, 0), 0.01) for n in (267, 268)] == ["undecided", "pass"]


@pytest.mark.parametrize(
    ("lost", "gained", "by_formula", "exact"),
    [(2, 2, 619, 800), (4, 4, 1237, 1330), (20, 20, 6183, 6210), (5, 3, 4940, 5250)],
)
def test_the_examples_needed(lost, gained, by_formula, exact):
    seen = outcomes(400, lost, gained)
    assert paired.examples_needed(seen, 0.01) == pytest.approx(exact, rel=0.08)
    of_any_metric = paired.Paired(**vars(seen) | {"flips": None})
    assert paired.examples_needed(of_any_metric, 0.01) == by_formula


def test_holm():
    assert holm(np.array([0.5, 0.004, 0.012, 0.02, 0.03])) == near([0.5, 0.02, 0.048, 0.06, 0.06])


@pytest.mark.parametrize(("count", "lost", "gained"), [(1000, 0.03, 0.015), (300, 0.1, 0.05)])
def test_score_intervals_cover(count, lost, gained):
    draws = np.random.default_rng(0).multinomial(count, [lost, gained, 1 - lost - gained], 5000)
    low, high = paired.score_interval(draws[:, 0], draws[:, 1], count)
    assert 0.93 <= np.mean((low < lost - gained) & (lost - gained < high)) <= 0.97


@pytest.mark.parametrize("count", [40, 600])
def test_intervals_cover_when_tokens_of_one_text_move_together(count):
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        lengths = random.integers(5, 60, count).astype(float)
        before = random.normal(3, 0.3, count)
        after = before + random.normal(0.05, 0.1, count)
        sides = ({"nll": nll * lengths, "count": lengths} for nll in (before, after))
        low, high = METRICS["perplexity"].compare(*sides).interval
        covered.append(low < np.exp(3.05) - np.exp(3) < high)
    assert 0.93 <= np.mean(covered) <= 0.97


def class_counts(labels, answers, classes):
    present, predicted = np.eye(classes)[labels], np.eye(classes)[answers]
    columns = {"found": present * predicted, "predicted": predicted, "present": present}
    return columns | {"count": np.ones(len(labels))}


def with_losses(random, labels, share):
    """Both models' counts, if the candidate answers 0 for that share of the other classes."""
    answers = labels * (random.random(len(labels)) >= share)
    return (class_counts(labels, each, labels.max() + 1) for each in (labels, answers))


CLASS_METRICS = {"f1": POSITIVE_F1, "macro_f1": METRICS["f1"], "bal": METRICS["balanced_accuracy"]}


@pytest.mark.parametrize("name", CLASS_METRICS)
@pytest.mark.parametrize("sizes", [(490, 10), (460, 40), (470, 20, 6, 4)], ids=str)
def test_a_rare_class_seldom_passes_falsely(name, sizes):
    random, metric = np.random.default_rng(0), CLASS_METRICS[name]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    large = np.repeat(np.arange(len(sizes)), 400 * np.array(sizes))
    true_drop = metric.compare(*with_losses(random, large, 0.1)).drop
    draws = (metric.compare(*with_losses(random, labels, 0.1)) for _ in range(200))
    # The limit is barely below the true drop, which is where false passes are most likely.
    assert np.mean([paired.verdict(each, 0.99 * true_drop) == "pass" for each in draws]) < 0.05


@pytest.mark.parametrize("name", CLASS_METRICS)
def test_balanced_classes_still_pass_and_a_lost_rare_class_fails(name):
    random, metric = np.random.default_rng(0), CLASS_METRICS[name]
    balanced, rare = np.arange(1000) % 2, (np.arange(1000) < 10) * 1
    assert paired.verdict(metric.compare(*with_losses(random, balanced, 0.003)), 0.01) == "pass"
    assert paired.verdict(metric.compare(*with_losses(random, rare, 0.8)), 0.01) == "fail"
    unchanged = metric.compare(*with_losses(random, rare, 0))
    assert paired.verdict(unchanged, 0.01) == "undecided"
    more = np.tile(rare, paired.examples_needed(unchanged, 0.01) // 700)
    assert paired.verdict(metric.compare(*with_losses(random, more, 0)), 0.01) == "pass"


def regression(random, name, added):
    """Compare a model with errors of variance 0.09 with one that has `added` on top of them."""
    labels, errors = random.normal(size=len(added)), random.normal(0, 0.3, len(added))
    shared = {"total": labels[:, None], "squares": labels**2, "count": np.ones(len(added))}
    return METRICS[name].compare(
        *(shared | {"squared_error": each**2} for each in (errors, errors + added))
    )


HEAVY_TAILS = {  # each has a variance of 0.05
    "outliers": lambda random: (random.random(500) < 0.01) * 5**0.5,
    "outliers_of_any_size": lambda random: (
        (random.random(500) < 0.01) * random.normal(0, 5**0.5, 500)
    ),
    "student": lambda random: random.standard_t(4, 500) * 0.025**0.5,
}


@pytest.mark.parametrize("tail", HEAVY_TAILS)
@pytest.mark.parametrize(("name", "true_drop"), [("r2", 0.05), ("rmse", 0.14**0.5 - 0.3)])
def test_heavy_tailed_errors_seldom_pass_falsely(tail, name, true_drop):
    random = np.random.default_rng(0)
    draws = [regression(random, name, HEAVY_TAILS[tail](random)) for _ in range(400)]
    assert np.mean([paired.verdict(each, true_drop) == "pass" for each in draws]) < 0.05
    assert np.mean([each.interval[0] < true_drop < each.interval[1] for each in draws]) > 0.93


def test_light_tailed_errors_keep_a_narrow_interval():
    random = np.random.default_rng(0)
    draws = [regression(random, "r2", random.normal(0, 0.05, 500)) for _ in range(100)]
    assert np.mean([paired.verdict(each, 0.01) == "pass" for each in draws]) > 0.95
    margins = [(each.bounds[1] - each.drop) / each.standard_error for each in draws]
    assert np.median(margins) < 1.2 * 1.645


SCORES, RIGHT = np.array([0.3, 0.4, 0.55, 0.7, 0.8, 0.95]), np.array([1.0, 0, 1, 0, 1, 0])


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("uniform", 0.21667), ("adaptive", 0.36667), ("convex", 0.27), ("adaptive-convex", 0.26792)],
)
def test_binned_ece(estimator, expected):
    assert calibration.ece(SCORES, RIGHT, estimator, bins=2) == near(expected)
    assert calibration.ece(SCORES, RIGHT, estimator, bins=1) == near(0.11667)
    assert calibration.ece(np.ones(9), np.ones(9), estimator) == 0


def test_kernel_ece():
    assert calibration.kernel_ece(SCORES, RIGHT, 0.1) == near(0.30438, 2e-4)
    assert calibration.kernel_ece(np.ones(9), np.ones(9), 0.03) == near(0.02394)
    assert 0 < calibration.ece(np.ones(9), np.ones(9), "kernel") < 0.001


def test_ece_and_temperature_agree_with_direct_computation():
    logits = 3 * torch.randn(4000, 10, dtype=torch.float64)
    labels = torch.multinomial((logits / 1.7).softmax(1), 1)[:, 0]
    confidence, answers = (each.numpy() for each in logits.softmax(1).max(1))
    right = (answers == labels.numpy()) * 1.0
    theirs = multiclass_calibration_error(logits.softmax(1), labels, 10, n_bins=15)
    assert calibration.ece(confidence, right, "uniform") == near(theirs.item())

    margins = logits - logits.amax(1, keepdim=True)
    sums, true = calibration.tempered_sums(margins), margins[range(4000), labels]
    temperature, scaled = calibration.scale_temperature(sums.numpy(), true.numpy())
    loss = torch.nn.functional.cross_entropy
    best = minimize_scalar(lambda t: loss(logits / t, labels).item(), bounds=(0.1, 9)).x
    assert temperature == pytest.approx(best, rel=0.005)
    assert scaled == near((logits / temperature).softmax(1).amax(1).numpy(), 1e-3)
    floor = calibration.noise_floor(scaled, "adaptive", 0)
    assert calibration.ece(scaled, right, "adaptive") < 2 * floor
    assert calibration.ece(confidence, right, "adaptive") > 5 * floor


def test_the_between_group_index():
    groups = np.repeat([0, 1], 4)
    assert between_group_index(np.array([1, 1, 1, 2, 1, 1, 0, 0]), groups) == near(9 / 98)
    assert between_group_index(np.array([0, 0, 2, 2, 1, 1, 1, 1]), groups) == 0
    assert np.isnan(between_group_index(np.zeros(8), groups))


TINY = [
    (np.array([[1.0, 1], [1, -1], [-1, 0]]), np.array([0, 0, -0.5])),
    (np.array([[1.0, 2, -3]]), np.zeros(1)),
]


@pytest.mark.parametrize(
    ("norm", "exact", "first", "in_corner"),
    [(1, 5, 6, 3), (2, 5.38516, 6.32456, 3.16228), (np.inf, 7, 8, 4)],
)
def test_lipschitz_brackets(norm, exact, first, in_corner):
    ones = np.ones(2)
    assert lipschitz_bracket(TINY, -ones, ones, norm, 60) == near((exact, exact))
    assert lipschitz_bracket(TINY, -ones, ones, norm, 0)[1] == near(first)
    assert lipschitz_bracket(TINY, 0 * ones, ones, norm, 60) == near((in_corner, in_corner))


def test_lipschitz_of_the_identity_with_a_dead_unit():
    layers = [(np.array([[1.0], [-1], [0]]), np.zeros(3)), (np.array([[1.0, -1, 5]]), np.zeros(1))]
    assert lipschitz_bracket(layers, -np.ones(1), np.ones(1), 2, 0)[1] == near(2)
    assert lipschitz_bracket(layers, -np.ones(1), np.ones(1), 2, 60) == near((1, 1))


@pytest.mark.parametrize("seed", range(4))
def test_lipschitz_agrees_with_enumerating_the_patterns(seed, monkeypatch):
    monkeypatch.setattr("secateurs._audit.metrics.lipschitz._SAMPLES", 1)
    random = np.random.default_rng(seed)
    shapes = itertools.pairwise((2, 4, 4, 2))
    layers = [(random.normal(size=(n, m)), 0.3 * random.normal(size=n)) for m, n in shapes]
    (w1, b1), (w2, b2), (w3, _) = layers
    first = random.uniform(-1, 1, (300_000, 2)) @ w1.T + b1
    codes = np.unique(np.c_[first > 0, first.clip(0) @ w2.T + b2 > 0] @ 2 ** np.arange(8))
    patterns = codes[:, None] >> np.arange(8) & 1
    steepest = max(np.linalg.norm(w3 * on[4:] @ (w2 * on[:4]) @ w1, 2) for on in patterns)
    assert lipschitz_bracket(layers, -np.ones(2), np.ones(2), 2, 60) == near((steepest, steepest))
