"""The quick form of each worked example learns its task, and keeps some of that when shrunk."""

from importlib import import_module

import pytest
import torch

pytestmark = pytest.mark.usefixtures("quick_timing")


def scores_of(example):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return import_module(f"examples.{example}").main(quick=True)
    finally:
        torch.set_num_threads(threads)


def test_addition():
    scores = scores_of("sequences.addition")
    assert scores["original"] > 0.8
    assert scores["secateurs"] > 0.5  # every digit of a sum must be right


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "gain"), [("agents.pendulum", 400), ("agents.four_rooms", 0.2)]
)
def test_a_policy_beats_a_random_one(example, gain):
    scores = scores_of(example)
    assert scores["original"] > scores["random"] + gain
    assert scores["secateurs"] > scores["random"] + gain / 2


@pytest.mark.slow
def test_the_assistant_beats_both_fixed_choices():
    scores = scores_of("agents.assist")
    assert min(scores["original"], scores["secateurs"]) > scores["best fixed"] + 0.1


@pytest.mark.slow
def test_waves_are_predicted_better_than_by_calm_water():
    scores = scores_of("sequences.waves")
    assert scores["original"] < scores["zero"] / 10
    assert scores["secateurs"] < scores["zero"] / 3


def test_stable_baselines_predicts_with_the_shrunk_actor():
    scores = scores_of("agents.stable_baselines")
    assert scores["share"] <= 0.25
    assert min(scores["original"], scores["secateurs"]) > 50  # a random policy gets 22


@pytest.mark.slow
def test_an_evolved_classifier_keeps_its_accuracy_under_a_budget_for_each_group():
    scores = scores_of("fairness.fair_evolution")
    assert scores["original"] > scores["majority"] + 0.1
    assert scores["secateurs"] > scores["original"] - 0.02


def test_a_hopfield_memory_is_factored_without_loss():
    scores = scores_of("sequences.hopfield")
    assert scores["within capacity"] == scores["original"] == scores["secateurs"] == 1
    assert scores["beyond capacity"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "learned", "drop"),
    [
        ("biosignals.gestures", 0.9, 0.05),
        ("biosignals.p300", 0.85, 0.05),
        ("language.aspect_sentiment", 0.9, 0.05),
        ("language.opinion_words", 0.9, 0.05),
        ("sequences.target_propagation", 0.9, 0.1),
        ("vision.glunet", 0.7, 0.05),
        ("vision.local_norm", 0.9, 0.05),
    ],
)
def test_a_system_learns_generated_data_and_stays_close_when_shrunk(example, learned, drop):
    scores = scores_of(example)
    assert scores["original"] > learned
    assert scores["secateurs"] > scores["original"] - drop


@pytest.mark.slow
def test_early_padding_evens_out_influence_and_its_macs_are_counted():
    scores = scores_of("vision.riap")
    assert scores["influence"] == [19] * 9
    assert 0.2 < scores["operations"] <= 0.25
    assert scores["original"] > 0.8
    assert scores["secateurs"] > scores["original"] - 0.05


@pytest.mark.slow
def test_collectors_find_far_more_than_random_moves_do():
    scores = scores_of("agents.collectors")
    assert scores["original"] > 3 * scores["random"]
    assert scores["secateurs"] > 0.85 * scores["original"]


@pytest.mark.slow
def test_a_conditioned_policy_comes_close_to_the_best_possible_play():
    scores = scores_of("agents.partners")
    assert scores["original"] > 0.9 * scores["best possible"]
    assert scores["secateurs"] > scores["original"] - 0.02


@pytest.mark.slow
def test_predators_capture_the_prey():
    scores = scores_of("agents.pursuit")
    assert scores["original"] > 0.3  # random play never does
    assert scores["secateurs"] > scores["original"] - 0.1
