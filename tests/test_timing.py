"""Timing and latency tables, on clocks and machines that the tests make up."""

import math
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from machines import time_layers_by
from nets import ON_TORCH, Net, ResidualNet, mlp, shrink
from torch import nn

import secateurs as sec
from secateurs._api.analysed import analyse_inputs
from secateurs._data.calls import Call
from secateurs._graph.trace.contractions import Convolution
from secateurs._methods.costs.latency import measure_latency
from secateurs._methods.costs.terms import CostTerms, branch_effect, group_effects
from secateurs._runtimes import latency_table as tables
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.registry import open_runtime
from secateurs._runtimes.timing import time_briefly, time_side_by_side
from secateurs._runtimes.workload import Workload
from secateurs._search.budget import Budget


@pytest.fixture
def taking(monkeypatch):
    """Makes a model whose calls take so long, by a clock that only calls move."""
    now = 0.0
    monkeypatch.setattr("time.perf_counter", lambda: now)

    def opener(seconds):
        def open_anew():
            own = seconds()

            def run():
                nonlocal now
                now += own * (1 + now / 10)

            return [run]

        return open_anew

    return opener


def test_a_machine_that_slows_down_cancels_out(taking):
    first, second = time_side_by_side([taking(lambda: 2e-3), taking(lambda: 1e-3)])
    assert (first.speedup, second.speedup) == (1, pytest.approx(2, rel=0.02))
    assert not second.noisy
    assert second.p95_ms > second.latency_ms > 1


def test_the_steady_state_counts_and_the_first_call_is_reported_beside_it(monkeypatch):
    now, streak = 0.0, []
    monkeypatch.setattr("time.perf_counter", lambda: now)

    def warming(seconds, cold):
        nonlocal now, streak
        streak = [*streak, seconds] if seconds in streak else [seconds]
        now += seconds * (1 + cold * max(1 - (len(streak) - 1) / 20, 0))

    openers = [lambda: [lambda: warming(0.02, 0)], lambda: [lambda: warming(0.001, 1)]]
    _, timing = time_side_by_side(openers)
    assert (timing.speedup, timing.latency_ms, timing.first_call_ms) == pytest.approx((20, 1, 2))


def test_calls_of_several_sizes_count_by_their_time(monkeypatch):
    calls = []
    monkeypatch.setattr("time.perf_counter", lambda: math.fsum(calls))

    def opener(*seconds):
        return lambda: [lambda each=each: calls.append(each) for each in seconds]

    _, timing = time_side_by_side([opener(0.002, 0.002, 0.02), opener(0.002, 0.002, 0.002)])
    assert (timing.speedup, timing.latency_ms) == pytest.approx((4, 2))


def test_noise_widens_the_interval_and_withholds_the_verdict(taking):
    draw = random.Random(0).uniform
    _, timing = time_side_by_side([taking(lambda: 2e-3), taking(lambda: draw(7e-4, 13e-4))])
    assert timing.noisy
    assert timing.speedup_interval[0] < 2 < timing.speedup_interval[1]
    assert Budget(speedup=2).is_within_noise(timing)
    assert not Budget(speedup=1.2).is_within_noise(timing)


def test_calls_of_seconds_are_timed_fewer_times(monkeypatch):
    def calls_to_time(seconds):
        calls = []
        monkeypatch.setattr("time.perf_counter", lambda: math.fsum(calls))
        openers = [lambda s=s: [lambda: calls.append(s)] for s in (seconds, seconds / 2)]
        assert time_side_by_side(openers)[1].speedup == pytest.approx(2)
        return len(calls)

    assert calls_to_time(4) < calls_to_time(0.025) / 2


def test_a_brief_timing_opens_each_model_once_and_keeps_to_its_time(monkeypatch):
    calls, opened = [], []
    monkeypatch.setattr("time.perf_counter", lambda: math.fsum(calls))

    def opener(seconds):
        return lambda: opened.append(seconds) or [lambda: calls.append(seconds)]

    _, timing = time_briefly([opener(0.002), opener(0.0005)], seconds=1)
    assert (timing.speedup, timing.latency_ms) == pytest.approx((4, 0.5))
    assert opened == [0.002, 0.0005]
    assert 1 <= sum(calls) < 1.3  # Each of three blocks ends its round of 0.1 s.


def form(groups=1, transposed=False, rank=2):
    return Convolution((3,) * rank, (2,) * rank, (1,) * rank, (1,) * rank, groups, transposed)


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_every_kind_of_layer_gets_a_time(runtime, quick_timing):
    forms = form(), form(32), form(2), form(2, True), form(rank=1), form(rank=3)
    kernels = [Kernel(2, 32, 64, (5,) * len(each.kernel), each) for each in forms]
    kernels += [Kernel(1, 3, 8, (5, 5), form()), Kernel(1, 5, 7), Kernel(1, 5, 7)]
    if runtime == "onnxruntime":
        kernels += [replace(k, int8=True) for k in kernels if not (k.form and k.form.transposed)]
    times = open_runtime(sec.Target(runtime=runtime)).layer_times(kernels)
    assert len(times) == len(kernels)
    assert all(0 < each < math.inf for each in times)


def test_layers_can_be_timed_by_the_clock_as_on_a_gpu(quick_timing):
    kernels = [Kernel(1, 3, 8, (5, 5), form()), Kernel(2, 5, 7)]
    times = np.array(open_runtime(sec.Target())._by_clock(kernels))
    assert times.shape == (2, 6)
    assert ((times > 0) & np.isfinite(times)).all()


def in_steps_of(step):
    def milliseconds(kernel):
        inputs, outputs = (-(-width // step) * step for width in (kernel.inputs, kernel.outputs))
        return 0.01 + 1e-3 * outputs + 1e-4 * inputs * outputs

    return milliseconds


def table_of(kernels, milliseconds):
    return tables.latency_table(kernels, lambda timed: [*map(milliseconds, timed)])


def latency_in_torch(model, example, total_ms):
    analysis, runtime = analyse_inputs(model, example, None, None), open_runtime(ON_TORCH)
    return analysis, measure_latency(
        runtime, runtime.build(analysis.model, Workload([analysis.call])), total_ms
    )


@pytest.mark.parametrize("step", [4, 8, 16])
def test_the_table_finds_the_step_and_the_fixed_cost(step):
    table = table_of([kernel := Kernel(1, 96, 48, (8, 8), form())], in_steps_of(step))
    assert table.step == step
    parts = [*vars(table.layers[kernel]).values()]
    assert parts == pytest.approx([0.01, 0, 0.048, 0.4608], abs=1e-9)


def test_layer_times_are_cached_by_their_settings_and_survive_damage():
    asked = []

    def times(**target):
        def measure(kernels):
            asked.append(kernels)
            return [[9, 2, 2]]

        return tables.cached_times([Kernel(1, 96, 48)], sec.Target(**target), "1.0", measure)

    assert (times(), times(), len(asked)) == ([2], [2], 1)
    assert (times(threads=1), len(asked)) == ([2], 2)
    for file in tables.platformdirs.user_cache_dir("secateurs").rglob("*.json"):
        file.write_text("[1, 2")
    assert (times(), len(asked)) == ([2], 3)


def test_the_predicted_time_follows_widths_and_branches(monkeypatch):
    time_layers_by(monkeypatch, in_steps_of(16))
    block = 2 * (0.01 + 0.064 + 0.4096)
    total = 2 * block + 1
    analysis, latency = latency_in_torch(ResidualNet(64), torch.randn(1, 3, 6, 6), total)
    branches = [branch_effect(analysis, each) for each in analysis.branches]
    cost = latency.cost(terms := CostTerms(analysis, group_effects(analysis) + branches))
    assert cost(terms.whole) == pytest.approx(total)
    assert block < total - cost(np.array([64, 64, 64, 0, 1])) < block + 0.5
    assert 0.44 < total - cost(np.array([64, 32, 64, 1, 1])) < 0.5


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layers_on_a_single_position_can_be_timed(quick_timing):
    layers = nn.Conv1d(2, 8, 2, padding="same"), nn.ConvTranspose1d(8, 2, 2, 2, 1, 1)
    _, latency = latency_in_torch(nn.Sequential(*layers), torch.randn(1, 2, 1), 1)
    assert len(latency.table.layers) == 2


def test_measure_takes_modules_and_files_in_lists_and_mappings(tmp_path, quick_timing):
    model, x = mlp(4, 8, 2), torch.randn(1, 4)
    sec.prune(model, x).save(tmp_path)
    timings = sec.measure({"module": model, "file": tmp_path / "model.onnx"}, x)
    assert list(timings) == ["module", "file"]
    assert timings["module"].speedup == 1
    assert timings["file"].latency_ms > 0

    seen = set()
    model.register_forward_pre_hook(lambda _, args: seen.add(len(args[0])))
    (timing,) = sec.measure([model], x, target=sec.Target(runtime="torch", batch_size=3))
    assert isinstance(timing, sec.Timing)
    assert seen == {3}
    with pytest.raises(sec.SecateursError, match="does not run on the inputs"):
        sec.measure([tmp_path / "model.onnx"], torch.randn(1, 5))


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        ([], "at least one"),
        (mlp(4, 2), "list or a mapping"),
        (["absent.onnx"], "no ONNX file"),
        ([__file__], "does not open"),
    ],
)
def test_measure_names_the_cause(models, cause):
    with pytest.raises(sec.SecateursError, match=cause):
        sec.measure(models, torch.randn(1, 4))


def test_outputs_that_fill_no_whole_block_are_charged_for_it():
    table = table_of([], lambda each: 1e-4 * each.inputs * math.ceil(each.outputs / 32) * 32)
    charged = table.charged(np.array([32, 48, 64, 240, 256]))
    # A width is that of one layer's outputs and of the next one's inputs, which waste nothing.
    assert charged.tolist() == pytest.approx([32, 56, 64, 248, 256])


def test_a_large_model_is_timed_in_new_processes(monkeypatch, quick_timing):
    runtime, call = open_runtime(sec.Target(threads=1)), Call((torch.ones(3, 4),), {})
    original, small = (runtime.build(mlp(4, width, 2), Workload([call])) for width in (64, 8))
    monkeypatch.setattr("secateurs._runtimes.onnxruntime.runtime._TIMED_APART_BYTES", small.size)
    monkeypatch.setattr(type(small), "session", lambda _: pytest.fail("opened in this process"))
    original.__dict__["_input_shapes"] = [["batch", 4]]
    pair = runtime.time(original, small)
    assert pair.original.speedup == 1 and 0 < pair.candidate.latency_ms <= pair.candidate.p95_ms
    small.exported.file.write_bytes(b"damaged")
    with pytest.raises(
        sec.SecateursError, match=r"process that times the model failed.*model.onnx"
    ):
        runtime.time(original, small)


def test_the_workload_has_all_the_sizes_whatever_their_order():
    model = Net(lambda m, x: m.layers(x).mean(1), layers=mlp(4, 32, 3))
    batches = [torch.randn(4, length, 4) for length in range(2, 82, 2)]

    def timed(data):
        options = {"macs": 0.8, "eval_data": batches[:3]}
        return shrink(model, data, **options).report.to_dict()["target"]["inputs"]

    assert timed(batches) == timed(batches[::-1])
    shortest, longest = map(int, re.findall(r"\[1, (\d+), 4\]", timed(batches)))
    assert shortest <= 12 and longest >= 70
