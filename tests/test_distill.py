import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from nets import Net, blobs, conv, mlp, same_weights, shrink, size
from torch import nn

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._train import loop
from secateurs._train.features import find_matches

pytestmark = pytest.mark.usefixtures("quick_timing")


def distill(student, teacher, data, **options):
    return sec.distill(student, teacher, data, **{"steps": 40, "progress": False} | options)


@torch.no_grad()
def gap(student, teacher, x):
    own, theirs = (getattr(y := model(x), "logits", y) for model in (student, teacher))
    return F.mse_loss(own, theirs).item()


def noisy(x):
    return x + 0.1 * torch.randn_like(x)


@pytest.fixture(scope="module")
def cut(trained):
    return sec.prune(trained[0], trained[1][:1], remove=0.6)


@pytest.mark.parametrize("labelled", [True, False])
def test_training_wins_the_accuracy_back_and_changes_nothing_else(trained, cut, labelled, tmp_path):
    teacher, images, labels = trained
    before, state = copy.deepcopy([cut.model, teacher]), torch.get_rng_state()
    data = tuple(each[:800] for each in blobs(1400))
    student = distill(cut.model, teacher, data if labelled else data[0], steps=200)
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(same_weights, before, [cut.model, teacher]))
    hits = [(m(images).argmax(1) == labels).float().mean() for m in (cut.model, student, teacher)]
    assert hits[0] < 0.7 and hits[1] > hits[2] - 0.08
    assert not any(each.training for each in student.modules())
    result = copy.copy(cut)
    result.model = student
    result.save(tmp_path / "small")
    assert same_weights(sec.load(tmp_path / "small", teacher), student)


def test_the_plan_matches_the_channels_of_the_blocks(trained, cut):
    matches = find_matches(cut.model, trained[0], cut.plan, Call((trained[1][:2],), {}))
    kept = cut.plan.kept["blocks.1.second.1.weight"][0]
    assert {path: axes[1].tolist() for path, axes in matches.items()} == {
        "blocks.0": kept,
        "blocks.1": kept,
    }


def _segmenter(width):
    return nn.Sequential(conv(3, width), nn.ReLU(), nn.Conv2d(width, 3, 1))


def _tagger(width):
    return nn.Sequential(nn.Embedding(20, width), mlp(width, width, 5))


def _language_model(width):
    sizes = {"n_embd": width, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=20, initializer_range=0.3, use_cache=False, **sizes)
    return transformers.GPT2LMHeadModel(config)


def _numbers():
    return torch.randn(300, 8)


def _tokens():
    return torch.randint(20, (300, 6))


TASKS = {
    "regression": (lambda n: mlp(8, n, 2), _numbers, lambda x, y: y),
    "binary": (lambda n: mlp(8, n, 1), _numbers, lambda x, y: (y[:, 0] > y.median()).long()),
    "probabilities": (
        lambda n: mlp(8, n, 3).append(nn.Softmax(1)),
        _numbers,
        lambda x, y: y.argmax(1),
    ),
    "multilabel": (lambda n: mlp(8, n, 4), _numbers, lambda x, y: (y > 0).float()),
    "tokens": (_tagger, _tokens, lambda x, y: y.argmax(2).where(x > 2, -100)),
    "language": (_language_model, _tokens, lambda x, y: None),
    "pixels": (_segmenter, lambda: torch.randn(300, 3, 4, 4), lambda x, y: y.argmax(1)),
    "vectors": (
        lambda n: Net(lambda net, x: F.normalize(net.body(x)), body=mlp(8, n, 8)),
        _numbers,
        lambda x, y: None,
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_an_unrelated_student_learns_any_task(task):
    build, draw, label = TASKS[task]
    teacher, student, x = build(16).eval(), build(12).eval(), draw()
    labels = label(x, teacher(x).detach() if task != "language" else None)
    trained = distill(student, teacher, x if labels is None else (x, labels), steps=80)
    assert gap(trained, teacher, x) < 0.7 * gap(student, teacher, x)


def test_mixed_precision_learns_as_well(monkeypatch):
    teacher, student, x = mlp(8, 16, 3), mlp(8, 16, 3), torch.randn(300, 8)
    exact = distill(student, teacher, x, steps=100)
    monkeypatch.setattr("secateurs._train.losses._BFLOAT16_ABOVE", 0)
    monkeypatch.setattr("secateurs._train.losses.has_bfloat16", lambda device: True)
    mixed = distill(student, teacher, x, steps=100)
    assert not same_weights(mixed, exact)
    assert gap(mixed, teacher, x) == pytest.approx(gap(exact, teacher, x), rel=0.2)


def test_it_never_returns_a_worse_model():
    teacher, x = mlp(8, 16, 3), torch.randn(200, 8)
    student = copy.deepcopy(teacher)
    assert same_weights(
        distill(student, teacher, (x, torch.randint(3, (200,))), eval_data=x), student
    )


def test_frozen_and_protected_layers_stay_and_types_are_kept():
    teacher, student, x = mlp(8, 16, 16, 3).half(), mlp(8, 8, 8, 3).half(), torch.randn(200, 8)
    student[0].requires_grad_(False)
    trained = distill(student, teacher, iter(x.split(16)), protect=["2"])
    assert [same_weights(trained[n], student[n]) for n in (0, 2, 4)] == [True, True, False]
    assert [each.weight.requires_grad for each in trained[::2]] == [False, True, True]
    assert {each.dtype for each in trained.parameters()} == {torch.float16}


def test_a_nan_loss_stops_the_training_and_keeps_good_weights(trained, cut):
    teacher, images, _ = trained
    calls = iter(range(1000))
    with pytest.warns(UserWarning, match=r"stopped at step \d+, where the loss was not a number"):
        student = distill(cut.model, teacher, images, augment=lambda x: x / (next(calls) < 30))
    assert gap(student, teacher, images) < gap(cut.model, teacher, images) / 2


@pytest.mark.parametrize("schedule", [None, "gator"])
def test_a_stopped_training_resumes_exactly(trained, schedule, tmp_path, monkeypatch):
    model, images, _ = trained
    options = {"macs": 0.3, "steps": 24, "augment": noisy, "schedule": schedule}
    options |= {"recipes": ["superclass_heads"], "max_examples": 64}
    expected, step, taken = shrink(model, images, **options).model, loop._step, []

    def counted(*arguments):
        taken.append(arguments[-1])
        if len(taken) == 8:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(loop, "_step", counted)
    with pytest.raises(KeyboardInterrupt):
        shrink(model, images, workdir=tmp_path, **options)
    assert same_weights(shrink(model, images, workdir=tmp_path, **options).model, expected)
    assert taken[8] == 6 and len(taken) == 26


def test_changed_data_does_not_resume(tmp_path):
    teacher, student, x = mlp(8, 16, 3), mlp(8, 8, 3), torch.randn(200, 8)
    distill(student, teacher, x, workdir=tmp_path)
    x[150] += 1
    resumed = distill(student, teacher, x, workdir=tmp_path)
    assert same_weights(resumed, distill(student, teacher, x))


@pytest.mark.parametrize("schedule", ["once", "rounds"])
def test_shrink_trains_after_the_repair(trained, schedule, tmp_path):
    model, images, labels = trained
    data = {"data": blobs(1400)[0][:800], "eval_data": (images, labels), "max_examples": 128}
    plain = shrink(model, **data, macs=0.06)
    result = shrink(model, **data, macs=0.06, steps=100, schedule=schedule)
    before, after = plain.report.to_dict(), result.report.to_dict()
    assert (after["training"]["steps"], after["training"]["schedule"]) == (100, schedule)
    assert after["divergence"] < 0.7 * before["divergence"]
    assert result.plan.kept == plain.plan.kept and size(result.model) == size(plain.model)
    assert "trained for 100 steps" in str(result.report)
    result.save(tmp_path / "small")
    assert same_weights(sec.load(tmp_path / "small", model), result.model)


def test_the_reports_examples_are_never_trained_on():
    seen, x = set(), torch.arange(100.0)[:, None].repeat(1, 4)

    def watched(batch):
        seen.update(batch[:, 0].tolist())
        return batch

    for data in (x, list(x.split(10))):
        report = shrink(mlp(4, 16, 3), data, macs=0.5, steps=9, augment=watched).report
        assert len(seen) == 100 - report.to_dict()["examples"] == 80


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps must be a whole number"),
        ({"augment": 3}, "augment must be a function"),
        ({"augment": lambda x, y: x}, "augment= failed with TypeError"),
        ({"recipes": ["lowchurn"]}, "no recipe 'lowchurn'. Choose from low_churn"),
        ({"recipes": {"jacobian": {"size": 1}}}, r"takes the options \['weight'\]"),
        ({"recipes": "class_weights"}, "'class_weights' cannot be used here: it needs labels"),
        ({"student": mlp(8, 4, 2)}, r"shapes \[\[\d+, 3\]\] and the student's"),
    ],
)
def test_bad_options_are_named(options, message):
    arguments = {"student": mlp(8, 4, 3), "teacher": mlp(8, 8, 3), "data": torch.randn(50, 8)}
    with pytest.raises(sec.SecateursError, match=message):
        distill(**arguments | options)


def test_training_is_judged_on_examples_that_the_repair_has_not_fitted():
    """With fewer examples than units, the repair is far better on its own than on new ones."""
    model, (x, new) = mlp(16, 256, 256, 32), torch.randn(2, 150, 16)
    options = {"params": 0.3, "eval_data": new, "augment": torch.randn_like}
    repaired = shrink(model, x, params=0.3, eval_data=new).report.to_dict()
    trained = shrink(model, x, steps=300, **options).report.to_dict()
    assert trained["output_error"] < 0.9 * repaired["output_error"]
    assert trained["training"]["loss_after"] < trained["training"]["loss_before"]


def test_the_summary_says_so_if_training_is_discarded():
    model, x = mlp(16, 64, 4), torch.randn(300, 16)
    result = shrink(model, x, params=0.9, steps=10, augment=lambda x: 0 * x + 1e3)
    assert "was discarded" in str(result.report) and "It was trained" not in str(result.report)
