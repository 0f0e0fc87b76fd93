import pytest
import torch
from nets import same_weights, shrink

pytestmark = pytest.mark.usefixtures("quick_timing")


def refuse(*_):
    raise KeyboardInterrupt


def test_a_stopped_job_ends_as_one_that_never_stopped(trained, tmp_path, monkeypatch):
    model, images, _ = trained
    expected = shrink(model, images[:100], macs=0.5).model
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("secateurs._methods.repair.refit", refuse)
        shrink(model, images[:100], macs=0.5, workdir=tmp_path)
    for done in ("_train.shared_statistics.collect", "_methods.repair.refit"):
        monkeypatch.setattr(f"secateurs.{done}", refuse)
        assert same_weights(shrink(model, images[:100], macs=0.5, workdir=tmp_path).model, expected)
    with pytest.raises(KeyboardInterrupt):
        shrink(model, torch.flip(images[:100], [2]), macs=0.5, workdir=tmp_path)
