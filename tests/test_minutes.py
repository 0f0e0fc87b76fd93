"""`minutes=`, the estimate, and progress. A made-up clock gives the times."""

import io
import threading

import pytest
import torch
from machines import Machine
from nets import mlp, shrink

import secateurs as sec
from secateurs import _clock, _progress
from secateurs._api import extensions
from secateurs._api.forecast import Forecast
from secateurs._data.isolation import quiet
from secateurs._runtimes import machine
from secateurs._runtimes.protocol import Runtime


class SlowMachine:
    """A timing takes 3 s, and statistics and a repair each take a second for ten examples."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        Machine(monkeypatch)
        monkeypatch.setattr(_clock, "time", self)
        for stage in ("statistics", "repair"):
            monkeypatch.setattr(Forecast, stage, lambda _, examples: examples / 10)
        self._delay(monkeypatch, Runtime, "time", lambda *_: 3)
        self._delay(monkeypatch, extensions, "repair", lambda *given: given[2].count / 10)
        self._delay(monkeypatch, extensions, "shared_statistics", lambda *x: x[1].count / 10)

    def _delay(self, monkeypatch, holder, name, seconds):
        function = getattr(holder, name)

        def delayed(*given):
            found = function(*given)
            self.now += seconds(*given)
            return found

        monkeypatch.setattr(holder, name, delayed)

    def monotonic(self):
        return self.now


@pytest.fixture
def slow(monkeypatch):
    return SlowMachine(monkeypatch)


def job():
    return mlp(12, 96, 96, 3), torch.randn(1280, 12)


def test_a_job_takes_fewer_examples_so_as_to_end_in_time(slow):
    whole = shrink(*job(), speedup=2).report.to_dict()
    assert slow.now > 200
    slow.now = 0
    quick = shrink(*job(), speedup=2, minutes=1.5).report.to_dict()
    assert 45 < slow.now <= 99
    assert quick["budget_met"]
    assert quick["calibration_examples"] < whole["calibration_examples"] / 2
    assert any("To end within minutes" in note for note in quick["notes"])


@pytest.mark.parametrize("call", [sec.explore, sec.shrink])
def test_a_search_of_many_cuts_ends_in_time_with_the_best_so_far(slow, call):
    options = {
        "target": sec.Target(runtime="torch"),
        "metric": "output_error",
        "progress": False,
        "methods": "prune",
    }
    found = call(*job(), minutes=2, **options | ({"max_drop": 0.2} if call is sec.shrink else {}))
    assert slow.now <= 132
    result = found if call is sec.shrink else found.results[-1]
    assert result.report.to_dict()["speedup"] > 1.3


def test_a_time_that_no_result_fits_is_refused_before_the_work(slow):
    with pytest.raises(sec.SecateursError, match=r"minutes is too short.*first result.*about"):
        shrink(*job(), speedup=2, minutes=0.05)
    assert slow.now == 0


def test_the_estimate_comes_before_the_long_work(slow, capsys):
    shrink(*job(), macs=0.5, progress=True)
    said = capsys.readouterr().err
    assert said.index("Estimated time: about 4 min in all") < said.index("Collecting statistics")


def test_a_long_stage_repeats_itself_in_a_log_also_while_output_is_hidden(monkeypatch):
    repeated = threading.Event()

    class Log(io.StringIO):
        def flush(self):
            if "1 of 3 done" in self.getvalue():
                repeated.set()

    monkeypatch.setattr("sys.stderr", log := Log())
    monkeypatch.setattr(_progress, "_LONGEST_SILENCE", 0.01)
    progress, threads = _progress.Progress(shown=True), threading.active_count()
    with progress.never_silent():
        for number in progress.over(range(3), "Counting"):
            with quiet():
                assert number != 1 or repeated.wait(30)
    assert "  Counting (1 of 3 done, " in log.getvalue()
    assert threading.active_count() == threads


@pytest.mark.parametrize(("others", "is_busy"), [(0.1, False), (2.5, True)])
def test_other_programs_that_take_the_timed_cores_are_noticed(monkeypatch, others, is_busy):
    readings = iter(torch.tensor([[0, 0], [10, 10 * others]]).numpy())
    monkeypatch.setattr(machine.CpuLoad, "_seconds", lambda _: next(readings))
    monkeypatch.setattr(machine, "_own_cores", lambda: range(4))
    monkeypatch.setattr(machine, "_ENOUGH_CORES", 0.85)
    assert machine.CpuLoad(sec.Target(threads=2)).was_high() == is_busy
