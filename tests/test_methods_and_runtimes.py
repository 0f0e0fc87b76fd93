"""The checks that every method and every runtime must pass. New ones join by being registered."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import mlp, same_weights, size

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._methods.registry import METHODS
from secateurs._runtimes.kernels import layer_kernels, non_empty, timed_trace
from secateurs._runtimes.openvino import session as openvino
from secateurs._runtimes.openvino.runtime import OpenVinoArtifact
from secateurs._runtimes.target import RUNTIMES
from secateurs._search.budget import PARAMS

pytestmark = pytest.mark.usefixtures("quick_timing")

TARGETS = {name: sec.Target(runtime=name) for name in RUNTIMES}
TARGETS["profile"] = sec.Target(profile=Path(__file__).with_name("released") / "0.1.0/profile.json")


class SearchReachedError(Exception):
    pass


@pytest.fixture(scope="module", autouse=True)
def _openvino_in_float32():
    """Its default is bfloat16 where the CPU has that, which would hide a wrong file in rounding."""
    openvino._core().set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    yield
    openvino._core.cache_clear()


def weight_bytes(artifact, folder):
    """OpenVINO's graph is a file of XML, which for so small a model outweighs what int8 saves."""
    if not isinstance(artifact, OpenVinoArtifact):
        return artifact.size
    # The numbers in its nodes' names grow from one write to the next.
    assert artifact.size == pytest.approx(openvino.write_ir(artifact.exported.file, folder), 0.01)
    return (folder / openvino.WEIGHTS_NAME).stat().st_size


@pytest.fixture(scope="module", params=TARGETS)
def space(request, trained):
    """The space that `shrink` would search."""

    def stop(trials, _):
        raise SearchReachedError(trials.space)

    # On a CPU, "auto" leaves 16 bits out for so small a model. test_pytorch.py has the rest.
    named = {"onnxruntime": ["float16"], "torch": ["float16", "bfloat16"]}
    methods = ["auto", *named.get(request.param, ())]
    options = {"methods": methods, "target": TARGETS[request.param], "progress": False}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SearchReachedError) as caught:
        patch.setattr("secateurs._api.shrink.search", stop)
        sec.shrink(trained[0], trained[1][:300], size_mb=0.02, **options)
    return caught.value.args[0]


def relative_error(found, expected):
    return ((found[0] - expected[0]).norm() / expected[0].norm()).item()


def test_a_runtime_runs_sizes_and_times_the_original(space, trained, tmp_path):
    baseline = space.baseline
    runtime, artifact, call = baseline.runtime, baseline.artifact, Call((trained[1][:5],), {})
    expected = call.outputs(trained[0])
    assert relative_error(artifact.predictor(True)(call), expected) < 1e-4
    assert relative_error(call.outputs(artifact.as_module()), expected) < 1e-4
    assert 0.95 < weight_bytes(artifact, tmp_path) / (4 * size(trained[0])) < 1.2
    timing = runtime.time(artifact, artifact)
    assert (timing.speedup, timing.original) == (1, timing.candidate)
    kernels = non_empty(layer_kernels(timed_trace(artifact.model, artifact.timed_call)))
    times = runtime.layer_times(kernels)
    assert len(times) == 6
    assert all(0 < each < math.inf for each in times)


@pytest.mark.parametrize(
    "kind",
    [x for x in METHODS if not x.reduces_input and x.name not in ("compile", "float8")],
    ids=lambda kind: kind.__name__,
)
def test_a_method_on_a_runtime(space, kind, trained, tmp_path):
    method = next((each for each in space.methods if type(each) is kind), None)
    if conflict := kind.conflict(space.baseline.runtime, False, None):
        assert method is None
        assert kind.name in conflict
        return
    decisions = space.decisions_of(method)
    assert len({each.key for each in decisions}) == len(decisions) > 0
    for decision in decisions:
        assert (np.diff(decision.options) > 0).all()
        assert (np.diff(decision.losses) <= 1e-9).all()
        assert decision.losses[-1] == 0
    assert not space.edit({each.key: each.options[-1] for each in decisions}).methods

    # The largest decision, at an option in the middle.
    decision = max(decisions, key=lambda each: len(each.options))
    config = {decision.key: int(decision.options[(len(decision.options) - 1) // 2])}
    edit, candidate = space.edit(config), space.finish(config)
    assert candidate.figures.compression.methods == (kind.name,)
    assert edit.is_cut == kind.cuts
    (files := tmp_path / "files").mkdir()
    after, before = (weight_bytes(x.artifact, files) for x in (candidate, space.baseline))
    assert after < 0.97 * before
    assert same_weights(space.baseline.analysis.model, trained[0])

    call = Call((trained[1][300:],), {})
    outputs = candidate.artifact.predictor(True)(call)
    error = relative_error(outputs, call.outputs(trained[0]))
    assert error == pytest.approx(space.loss(candidate) ** 0.5, rel=0.5)
    unrepaired = relative_error(call.outputs(edit.unrepaired()), call.outputs(trained[0]))
    assert 0 < error < (0.8 * unrepaired if kind.cuts else 0.1)
    if kind.cuts:
        repaired, problem = space.repaired(config), space.problem(space.baseline.artifact, 1, True)
        assert relative_error(outputs, call.outputs(repaired.model)) < 1e-4
        options = [config.get(each.key, each.curve.widths[-1]) for each in problem.variables]
        predicted = problem.costs[PARAMS](np.array(options))
        assert predicted == pytest.approx(size(repaired.model), rel=0.01)
        report = sec.Report({"original": {}, "candidate": {}, "notes": []})
        sec.Result(repaired.model, repaired.plan, report, candidate.artifact).save(
            tmp_path / "small"
        )
        assert same_weights(sec.load(tmp_path / "small", trained[0]), repaired.model)


def test_a_new_runtime_needs_only_its_own_file_and_one_line(monkeypatch, tmp_path, quick_timing):
    monkeypatch.setitem(RUNTIMES, "numpy", "own_runtime:ChainRuntime")
    model, x, target = mlp(16, 256, 256, 4), torch.randn(300, 16), sec.Target(runtime="numpy")
    result = sec.shrink(model, x, size_mb=0.1, methods="prune", target=target, progress=False)
    result.save(tmp_path)
    assert 0.09e6 < (tmp_path / "model.chain").stat().st_size <= 0.1e6
    assert "numpy.load" in (tmp_path / "README.md").read_text()
    audited = sec.audit(model, tmp_path / "model.chain", x, progress=False).to_dict()
    error = (result.model(x) - model(x)).norm() / model(x).norm()
    assert audited["output_error"] == pytest.approx(error.item(), rel=0.05)
    assert audited["target"]["runtime"] == "numpy"
    assert len(sec.measure([model, tmp_path / "model.chain"], x[:1], target=target)) == 2
    frontier = sec.explore(model, x, methods="prune", target=target, progress=False)
    assert frontier.pick(size_mb=0.2).report.to_dict()["target"]["runtime"] == "numpy"
