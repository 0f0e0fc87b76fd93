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
        ("language.curriculum", 0.9, 0.05),
        ("language.opinion_words", 0.9, 0.05),
        ("sequences.target_propagation", 0.9, 0.1),
        ("vision.channel_capacity", 0.9, 0.05),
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
@pytest.mark.parametrize(
    ("example", "learned", "drop"),
    [
        ("agents.ant", 40, 25),  # Standing still gets about 0.
        ("agents.reward_gating", 80, 5),  # A car that never arrives gets at most 0.
        ("agents.scheduler", -1.3, 0.03),  # A random scheduler has a slowdown of 1.7.
        ("agents.skills", 10, 1),  # Without a new skill, 7 coins are the most.
        ("agents.unlike_agents", -30, 2),  # A random team gets -42.
    ],
)
def test_an_agent_learns_its_task_and_stays_close_when_shrunk(example, learned, drop):
    scores, sign = scores_of(example), -1 if example == "agents.scheduler" else 1
    assert sign * scores["original"] > learned
    assert sign * (scores["secateurs"] - scores["original"]) > -drop


@pytest.mark.slow
def test_a_neuron_learns_delays_that_fit_a_compressed_pattern_too():
    scores = scores_of("simulations.delays")
    assert min(scores[0.5], scores[1]) > 0.9 > scores[-1]


def test_a_lagrangean_network_conserves_what_a_hopfield_network_loses():
    scores = scores_of("simulations.lagrangean")
    assert max(scores["energy"], scores["norm"]) < 1e-8 < 1 < scores["baseline"]


def test_a_wide_network_learns_and_keeps_its_variance():
    scores = scores_of("simulations.energy")
    assert max(scores["loss"], scores["energy"], scores["inner"]) < 0.2 < scores["outer"]


def test_a_neural_field_finds_brief_stops_and_their_times():
    scores = scores_of("simulations.stops")
    assert min(scores["field"], scores["correlation"]) > 0.9 > scores["rule"]


def test_a_network_learns_a_chaotic_map_and_repeats_with_its_noise():
    scores = scores_of("simulations.chaos")
    assert scores["error"] < 1e-3
    assert scores["fresh"] > 0.9 > 0.1 > scores["repeating"]


@pytest.mark.slow
def test_selection_and_expansion_cover_more_than_chance():
    scores = scores_of("simulations.exploration")
    assert scores["rrt"] > scores["est"]
    assert scores["novelty"] > scores["random"]


@pytest.mark.slow
def test_predators_capture_the_prey():
    scores = scores_of("agents.pursuit")
    assert scores["original"] > 0.3  # random play never does
    assert scores["secateurs"] > scores["original"] - 0.1
