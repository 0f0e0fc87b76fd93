"""A pass needs a metric that can see the harm, enough examples, and options that were used."""

import json

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from audited import audit, audit_outputs, figures_of, logits_for
from nets import Net, mlp, shrink
from onnx import helper, numpy_helper
from users import photos, run, text_model

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")


def policy_file(file, output, gain):
    weights = gain * np.random.default_rng(0).normal(0, 0.2, (8, 6)).astype("f")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["obs", "w"], [output])],
        "policy",
        [helper.make_tensor_value_info("obs", 1, ["n", 8])],
        [helper.make_tensor_value_info(output, 1, ["n", 6])],
        [numpy_helper.from_array(weights, "w")],
    )
    opsets = [helper.make_opsetid("", 13)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), file)
    return file


@pytest.mark.parametrize(
    ("output", "metric", "verdict"),
    [("actions", "r2", "fail"), ("y", "agreement", "undecided"), ("logits", "agreement", "pass")],
)
def test_the_name_of_a_files_only_output_tells_what_it_is(tmp_path, output, metric, verdict):
    files = [policy_file(tmp_path / f"{gain}.onnx", output, gain) for gain in (1, 2)]
    report = audit(*files, torch.randn(400, 8))
    assert (report["metric_name"], report["verdict"]) == (metric, verdict)


@pytest.mark.parametrize(
    "harm",
    [
        lambda t: 0.7 * t,
        lambda t: t + 1,
        torch.tanh,
        lambda t: torch.cat([t[:, :3], -8 - t[:, 3:]], 1),
    ],
    ids=["gain", "offset", "squashed", "mirrored where it is never the largest"],
)
def test_bare_outputs_do_not_pass_by_agreement_once_their_values_have_moved(harm):
    actions = torch.cat([torch.randn(400, 3) + 2, torch.randn(400, 1) - 4], 1)
    figures = figures_of(actions, harm(actions))
    assert (figures.drop, figures.verdict) == (0, "undecided")
    assert audit_outputs(actions, harm(actions), metric="r2")["verdict"] == "fail"
    assert figures_of(actions, harm(actions), metric="agreement").verdict == "pass"


def test_noise_on_a_classifiers_bare_logits_still_passes():
    logits = 3 * logits_for(torch.arange(400) % 5, 5)
    assert figures_of(logits, logits + torch.randn(400, 5)).verdict == "pass"


@pytest.mark.parametrize(
    "arrange",
    [
        lambda t: t.view(-1, 20, 1),
        lambda t: t.view(-1, 20, 1, 1),
        lambda t: t.view(-1, 1, 20),
        lambda t: t.view(-1, 1, 1, 20),
        lambda t: t.view(-1, 2, 3, 20),
        lambda t: t.view(-1, 6, 20).mT,
    ],
)
def test_probabilities_are_classes_on_whichever_axis_they_lie(arrange):
    logits = 2 * torch.randn(240, 20)
    old, new = logits.softmax(1), (logits + torch.randn(240, 20)).softmax(1)
    figures = figures_of(arrange(old), arrange(new), metric="divergence")
    expected = F.kl_div(new.log(), old, reduction="batchmean").item()
    assert (figures.drop, figures.verdict) == (pytest.approx(expected, rel=1e-3), "fail")


def test_the_divergence_of_sigmoids_is_that_of_each_yes_or_no():
    logits = torch.randn(400, 5)
    old, new = (torch.distributions.Bernoulli(logits=each) for each in (logits, logits + 0.5))
    expected = torch.distributions.kl_divergence(old, new).mean().item()
    figures = figures_of(old.probs, new.probs, metric="divergence")
    assert (figures.drop, figures.verdict) == (pytest.approx(expected, rel=1e-3), "fail")


@pytest.mark.parametrize(
    ("metric", "least", "most"),
    [
        ("agreement", 0, 1),
        ("accuracy", 0, 1),
        ("f1", 0, 1),
        ("divergence", 0, np.inf),
        ("cosine", -1, 1),
        ("r2", -np.inf, 1),
    ],
)
def test_no_interval_reaches_a_value_that_the_metric_cannot_have(metric, least, most):
    before = torch.randn(12, 3)
    after = torch.cat([-before[:1], before[1:]])
    labels = before.argmax(1) if metric in ("accuracy", "f1") else None
    report = audit_outputs(before, after, labels, metric=metric, subgroups=torch.arange(12) % 2)
    groups = report["subgroups"][0]["groups"]
    found = [(report["original"]["metric"], report[x]) for x in ("drop_interval", "drop_bounds")]
    found += [(each["original"]["metric"], each["drop_interval"]) for each in groups]
    found += [(each["original"], each["drop_interval"]) for each in report.get("classes", ())]
    sign = 1 if metric == "divergence" else -1
    assert all(least <= was + sign * end <= most for was, ends in found for end in ends)
    assert report["drop_interval"][0] < report["drop"] < report["drop_interval"][1]


def test_a_function_does_not_get_the_range_of_the_metric_that_it_is_named_like():
    def f1(model, x):
        return 50 + model(x)[:, 0]

    report = audit(model := mlp(4, 2), model, torch.randn(40, 4), metric=f1)
    assert (report["metric_name"], report["drop_interval"]) == ("f1", [0, 0])


@pytest.mark.parametrize("tokens", ["last_hidden_state", "token_embeddings"])
def test_an_embedder_is_judged_by_its_own_pooled_embedding(tokens):
    states, pooled = torch.randn(80, 5, 8), torch.randn(80, 8)
    moved = pooled + 0.4 * torch.randn(80, 8)
    expected = F.cosine_similarity(pooled, moved).mean().item()
    original = {tokens: states, "sentence_embedding": pooled}
    for candidate in ({tokens: states, "sentence_embedding": moved}, (states, moved), moved):
        figures = figures_of(original, candidate)
        assert (figures.candidate.metric, figures.verdict) == (pytest.approx(expected), "fail")
    assert figures_of(original, {tokens: states}).candidate.metric == 1
    assert figures_of({tokens: states}, original).candidate.metric == 1
    models = (
        Net(lambda self, rows, t=t: {tokens: states[rows], "sentence_embedding": t[rows]})
        for t in (pooled, moved)
    )
    report = audit(*models, torch.arange(80), metric="spearman")
    assert report["candidate"]["metric"] < 0.95


def test_enough_of_a_small_group_is_held_out():
    groups = np.where(np.arange(6000) % 10 == 0, "few", "many")
    options = {"params": 1, "max_drop": 0.02, "subgroups": groups, "max_examples": 64}
    report = shrink(mlp(4, 8, 2), torch.randn(6000, 4), **options).report.to_dict()
    few, many = report["subgroups"][0]["groups"]
    assert 250 < few["examples"] < many["examples"] / 7
    assert report["budget_met"]


def test_a_budget_is_not_called_met_for_a_group_that_is_too_small_to_tell():
    groups = np.where(np.arange(1000) < 20, "few", "many")
    options = {"params": 1, "max_drop": 0.02, "subgroups": groups}
    with pytest.warns(UserWarning, match=r"cannot be called met.*group few \(20\)"):
        result = shrink(mlp(4, 8, 2), torch.randn(64, 4), eval_data=torch.randn(1000, 4), **options)
    report = result.report.to_dict()
    assert (report["drop"], report["budget_met"], report["verdict"]) == (0, False, "undecided")


def test_a_tuple_of_three_inputs_is_split_by_its_rows():
    seen = []

    def metric(model, data):
        seen.append([len(each) for each in data])
        return model(sum(data)).mean(1)

    options = {"metric": metric, "forward": lambda model, a, b, c: model(a + b + c)}
    shrink(mlp(4, 16, 2), tuple(torch.randn(3, 80, 4)), params=0.8, **options)
    assert seen[0] == [20, 20, 20]


def test_options_that_cannot_apply_are_errors_in_python():
    model, x = mlp(4, 8, 1), torch.randn(40, 4)
    for options, message in [
        ({"ece": "kernel"}, "ece= needs"),
        ({"class_names": ["a"]}, "class_names= does not apply"),
        ({"target": sec.Target(prompt_tokens=8)}, "prompt_tokens is for"),
        ({"metric": "spearman", "show_examples": True}, "leave out show_examples"),
    ]:
        with pytest.raises(sec.SecateursError, match=message):
            audit(model, model, x, **options)
    with pytest.raises(sec.SecateursError, match="metric='top5' does not apply"):
        shrink(mlp(4, 8, 3), (x, torch.arange(40) % 3), params=0.5, metric="top5")


@pytest.fixture
def own_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(\n"
        "    nn.Conv2d(3, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))\n"
    )
    np.save("floats.npy", np.random.default_rng(0).random((8, 3, 5, 5)))
    return photos(tmp_path / "photos", each=8)


def test_options_that_cannot_apply_are_errors_on_the_command_line(own_models, tmp_path):
    embedder = text_model(tmp_path / "embedder", "BertModel", None)
    (tmp_path / "texts.csv").write_text("text,kind\ngood,1\nbad,0\n")
    for model, options in [
        ("own.py:build", "floats.npy --mean 0.5"),
        ("own.py:build", "floats.npy --pixel-max 255"),
        ("own.py:build", "photos --max-length 8"),
        (embedder, "texts.csv --label-column kind"),
    ]:
        for command in f"audit {model} {model}", f"shrink {model} -o small":
            message = run(f"{command} --data {options}").stderr
            assert f"{options.split()[1]} does not apply" in message
    assert "There is no file 'a.onnx'" in run("audit a.onnx b.onnx --data floats.npy").stderr


def test_the_report_names_images_that_were_not_normalised(own_models):
    def is_named(command):
        report = json.loads(run(f"{command} --data photos --runtime torch --json -q").stdout)
        return any("without --mean or --std" in note for note in report["notes"])

    assert is_named("shrink own.py:build --params 0.8 --methods prune -o small")
    assert is_named("audit own.py:build small")
    assert not is_named("audit own.py:build small --mean 0.5")
