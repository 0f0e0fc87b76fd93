"""The recipes of docs/deployment.md, in their quick form, against the real packages."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks import jobs

pytestmark = pytest.mark.usefixtures("quick_timing")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["YOLOv8n", "YOLO11n"])
def test_a_detector_stays_small_through_its_own_trainer_and_predicts_from_onnx(name):
    # Ultralytics patches other packages as it is imported.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        figures = process.submit(jobs.run, name, quick=True).result()
    assert figures["tuned_params"] == figures["params"] <= 0.6
    assert figures["metric_name"] == "mean_ap"
    assert any(12 <= layer <= 21 for layer in figures["cut_layers"]), "the neck"
    assert figures["file"] == ["images", "output0", 17]
    assert figures["names"] == {0: "box", 1: "disc"}


def test_an_embedder_keeps_its_vectors_and_still_encodes():
    figures = jobs.run("MiniLM", quick=True)
    assert figures["params"] <= 0.7
    assert figures["metric_name"] == "cosine"
    assert min(figures["cosine"], figures["cosine_of_encode"]) > 0.98


@pytest.mark.slow
def test_a_lightning_model_is_tuned_and_its_checkpoint_loads():
    figures = jobs.run("U-Net", quick=True)
    before, deployed, reloaded = figures["dice"]
    assert figures["params"] <= 0.6
    assert figures["timed"] == "(float32[1, 1, 64, 64])"
    assert deployed == pytest.approx(reloaded, abs=1e-3)
    assert deployed > max(0.7, before - 0.05)


@pytest.mark.parametrize("name", ["Whisper", "GPT-2"])
def test_generation_agrees_with_and_without_the_cache(name):
    figures = jobs.run(name, quick=True)
    assert figures["params"] <= 0.6
    assert figures["cached"] == figures["uncached"]
    assert figures["report"]["target"]["function"] == "generate"
    assert any("takes no cache" in note for note in figures["report"]["notes"])


@pytest.mark.slow
def test_a_machine_without_torch_profiles_itself_and_checks_the_result():
    figures = jobs.run("ResNet-18, predicted", quick=True)
    assert not figures["has_torch"]
    assert "predicted, not measured" in figures["summary"]
    assert figures["checked"]["failed"] == []
    assert 0 < figures["checked"]["measured"]["output_error"] < 0.1
