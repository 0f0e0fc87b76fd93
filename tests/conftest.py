import math

import pytest
import torch
from hypothesis import HealthCheck, settings
from nets import ResidualNet, blobs, fit

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: folder)


@pytest.fixture(autouse=True)
def _idle_machine(monkeypatch):
    """The tests run side by side, which would add a note to some reports and not to others."""
    monkeypatch.setattr("secateurs._runtimes.machine._ENOUGH_CORES", -math.inf)


@pytest.fixture(autouse=True)
def _work_on_the_cpu(monkeypatch, request):
    """Many tests compare our private copies with tensors on the CPU."""
    if request.path.name != "test_gpu.py":
        monkeypatch.setattr("torch.accelerator.current_accelerator", lambda *_, **__: None)


@pytest.fixture
def quick_timing(monkeypatch):
    """For tests that do not look at the times."""
    monkeypatch.setattr("secateurs._runtimes.turns._SECONDS_EACH_INSTANCE", 0)
    monkeypatch.setattr("secateurs._runtimes.turns._LOOP_CALLS", 1)
    monkeypatch.setattr("secateurs._runtimes.timing._LEAST_INSTANCES", 2)
    monkeypatch.setattr("secateurs._runtimes.timing._PATIENCE_SECONDS", 0)
    monkeypatch.setattr("secateurs._runtimes.turns._SECONDS_FOR_LAYERS", 0)


@pytest.fixture(scope="session")
def trained():
    """A trained CNN, with images and labels that it has not seen. Tests must not change it."""
    torch.manual_seed(0)
    images, labels = blobs(1400)
    return fit(ResidualNet(), images[:800], labels[:800]), images[800:], labels[800:]
