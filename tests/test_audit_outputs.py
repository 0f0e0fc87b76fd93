"""Outputs that fit no task are judged by their error, and a destroyed output never passes."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from audited import audit, audit_outputs, drop_of, figures_of, logits_for
from nets import Net

import secateurs as sec


def jittered(values, size=1e-3):
    return values * (1 + size * torch.randn_like(values))


def relative_error(before, after):
    return pytest.approx(float((after - before).norm() / before.norm()), rel=1e-4)


def detector_head(*shape, box=640.0):
    """Four box channels and six score channels, on the last axis."""
    return torch.cat([box * torch.rand(*shape, 4), torch.rand(*shape, 6) ** 4], -1)


def with_dead_scores(head):
    return torch.cat([head[..., :4], 0.02 * head[..., 4:10], head[..., 10:]], -1)


LAYOUTS = {
    "channels last": (lambda: detector_head(80, 30), lambda t: t),
    "channels first": (lambda: detector_head(80, 30), lambda t: t.mT),
    "grid": (lambda: detector_head(80, 5, 5), lambda t: t.movedim(-1, 1)),
    "anchors on a grid": (lambda: detector_head(80, 3, 4, 4), lambda t: t),
    "one box": (lambda: detector_head(300), lambda t: t),
    "mask coefficients": (
        lambda: torch.cat([detector_head(80, 30), torch.randn(80, 30, 32)], -1),
        lambda t: t.mT,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_beside_boxes_are_measured_on_their_own_scale(layout):
    make, arrange = LAYOUTS[layout]
    head = make()
    before, dead = arrange(head), arrange(with_dead_scores(head))
    figures = figures_of(before, dead, max_drop=5)
    assert (figures.task, figures.metric_name) == ("unknown", "output_error")
    assert figures.drop == figures.output_error == pytest.approx(0.98)
    assert (figures.verdict, figures.destroyed_outputs) == (
        "fail",
        ("channels 4 to 9 of the output",),
    )
    assert figures_of(before, jittered(before)).verdict == "pass"
    assert drop_of(before, dead).drop == math.inf


def test_a_named_task_or_metric_does_not_hide_dead_scores():
    head = detector_head(80, 30)
    for options in ({"metric": "agreement"}, {"task": "token_classification"}):
        figures = figures_of(head, with_dead_scores(head), **options)
        assert (figures.metric_name, figures.verdict) == ("agreement", "fail")
        assert figures.drop < 0.001


def test_rare_scores_beside_boxes_between_0_and_1():
    head = detector_head(80, 30, box=1.0) * torch.tensor([1] * 4 + [0.01] * 6)
    assert figures_of(head, with_dead_scores(head)).drop == pytest.approx(0.98)


def test_an_image_is_judged_by_its_error_and_the_report_says_so():
    before = torch.rand(40, 3, 8, 8)
    after = 0.9 * before  # The largest channel of each pixel stays the same.
    report = audit_outputs(before, after, subgroups=torch.arange(40) % 2)
    assert (report["task"], report["verdict"]) == ("unknown", "fail")
    assert report["candidate"]["metric"] == report["drop"] == pytest.approx(0.1)
    assert [each["drop"] for each in report["subgroups"][0]["groups"]] == pytest.approx([0.1] * 2)
    assert any("not read as any known task" in note for note in report["notes"])
    drop = drop_of(before, after)
    assert (drop.name, drop.drop) == ("output_error", pytest.approx(0.1))


def test_the_interval_of_the_output_error_covers_the_true_one():
    covered = []
    for _ in range(100):
        before = torch.randn(60, 2, 3, 3)
        after = before + 0.2 * torch.rand(60, 1, 1, 1) * torch.randn_like(before)
        low, high = figures_of(before, after).drop_interval
        covered.append(low < 0.2 / 3**0.5 < high)
    assert np.mean(covered) >= 0.88


def test_an_output_that_became_constant_fails_however_small_its_error():
    depth = 100 + 0.3 * torch.randn(50, 1, 6, 6)
    figures = figures_of(depth, torch.full_like(depth, 100))
    assert (figures.drop < 0.01, figures.verdict) == (True, "fail")


def detections(count):
    scores = torch.rand(count).sort(descending=True).values
    return {
        "boxes": 500 * torch.rand(count, 4),
        "labels": torch.randint(9, (count,)),
        "scores": scores,
    }


def as_rows(found):
    return torch.cat([found["boxes"], found["scores"][:, None], found["labels"][:, None]], 1)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("form", [dict, as_rows])
def test_detections_whose_number_varies(form, batch_size):
    found = [detections(count) for count in [0, 4, 1, 7, 4, 2] * 4]

    def judged(change, **options):
        after = [form({key: change(key, value) for key, value in d.items()}) for d in found]
        return figures_of([*map(form, found)], after, batch_size=batch_size, **options)

    reordered = judged(lambda key, t: (t if key == "labels" else jittered(t)).flip(0))
    assert (reordered.task, reordered.verdict, reordered.examples) == ("unknown", "pass", 24)
    assert judged(lambda key, t: t[:0], max_drop=5).verdict == "fail"
    assert judged(lambda key, t: t * (key != "scores"), max_drop=5).verdict == "fail"
    scores = torch.cat([each["scores"] for each in found])
    last = torch.cat([each["scores"][6:] for each in found])
    shortened = judged(lambda key, t: t[:6])
    assert (shortened.verdict, shortened.destroyed_outputs) == ("fail", None)
    assert shortened.drop >= last.norm() / scores.norm()
    assert {each.index for each in shortened.worst_examples} == {3, 9, 15, 21}


def test_the_best_boxes_may_change_places():
    before = torch.stack([as_rows(detections(20)) for _ in range(30)])
    assert figures_of(before, before[:, [1, 0, *range(2, 20)]]).drop == 0


def test_a_falling_curve_with_labels_is_still_regression():
    survival = torch.rand(50, 12).sort(descending=True).values
    assert drop_of(survival, survival, jittered(survival)).name == "r2"


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(40, 6, dtype=torch.complex64),
        lambda: torch.randint(128, (40, 3, 4, 4), dtype=torch.uint8) * 2,
    ],
    ids=["complex", "8-bit image"],
)
def test_values_that_are_not_floats_are_not_classes(make):
    before = make()
    drop = drop_of(before, (0.5 * before).to(before.dtype))
    assert (drop.name, drop.candidate) == ("output_error", pytest.approx(0.5))


def test_a_detector_that_finds_nothing_proves_nothing():
    nothing = [detections(0)] * 8
    assert figures_of(nothing, nothing).verdict == "undecided"
    with pytest.raises(sec.SecateursError, match="empty or zero for every example"):
        drop_of(nothing, nothing)


def test_a_module_that_returns_a_dictionary_for_each_image():
    def detector(threshold):
        def forward(self, images):
            rows = [each[each[:, 4] > threshold] for each in images]
            return [{"boxes": 300 * each[:, :4], "scores": each[:, 4]} for each in rows]

        return Net(forward)

    images = torch.rand(30, 12, 5)
    assert audit(detector(0.5), detector(0.5), images)["verdict"] == "pass"
    assert audit(detector(0.5), detector(1), images)["verdict"] == "fail"


DAMAGE = {
    "zero": torch.zeros_like,
    "mean": lambda values: values.mean(0).expand_as(values),
    "shuffled": lambda values: values.roll(1, 0),
    "not a number": lambda values: values * torch.nan,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("labelled", [True, False])
def test_a_later_output_that_is_destroyed_fails(damage, labelled):
    classes = torch.arange(400) % 4
    logits, age = logits_for(classes, 4), 40 + 5 * torch.randn(400, 1)
    labels = classes if labelled else None
    figures = figures_of((logits, age), (logits, DAMAGE[damage](age)), labels, max_drop=0.5)
    assert figures.task == ("classification" if labelled else "unknown")
    assert (figures.verdict, figures.destroyed_outputs) == ("fail", ("output 1",))
    assert drop_of((logits, age), (logits, DAMAGE[damage](age)), labels).drop == math.inf
    assert figures_of((logits, age), (logits, jittered(age)), labels).verdict == "pass"


def test_a_destroyed_output_fails_under_a_metric_function():
    x = torch.randn(100, 4)
    whole, broken = (Net(lambda self, x, k=k: {"logits": x, "value": k * x[:, 0]}) for k in (1, 0))
    report = audit(whole, broken, x, metric=lambda model, data: 1.0)
    assert (report["drop"], report["verdict"]) == (0, "fail")
    assert any("destroyed output 'value'" in note for note in report["notes"])


def test_an_output_that_the_candidate_lacks_is_named():
    logits = logits_for(torch.arange(400) % 4, 4)
    figures = figures_of({"features": torch.randn(400, 9), "logits": logits}, logits)
    assert (figures.task, figures.verdict) == ("classification", "pass")
    assert any("'features', which was not compared" in note for note in figures.notes)


@pytest.mark.parametrize("shape", [(4000, 1), (400, 10)], ids=["binary", "multilabel"])
def test_a_candidate_that_never_finds_the_rare_class_fails(shape):
    labels = (torch.arange(4000) % 401 == 0).view(shape).long()
    before = 8.0 * labels - 4
    figures = figures_of(before, before - 9, labels)
    assert (figures.drop, figures.verdict) == (pytest.approx(10 / 4000), "fail")
    assert "always predicts the same class" in figures.notes[0]
    assert drop_of(before, before - 9, labels).drop == math.inf


def test_a_small_regression_target_is_not_lost_beside_a_large_one():
    before = torch.randn(300, 2) * torch.tensor([1000, 1])
    figures = figures_of(before, before * torch.tensor([1, 0]), jittered(before))
    assert (figures.metric_name, figures.drop < 1e-4, figures.verdict) == ("r2", True, "fail")


def test_unlabelled_scores_fail_when_their_level_is_lost_but_logits_do_not():
    logits = torch.randn(400, 5)
    assert figures_of(logits.sigmoid(), 0.05 * logits.sigmoid()).verdict == "fail"
    assert figures_of({"logits": logits}, {"logits": 0.05 * logits}).verdict == "pass"
    assert figures_of(logits.softmax(1), logits).verdict == "pass"


@pytest.mark.parametrize(
    ("make", "task"),
    [
        (lambda: torch.randn(40, 5), "classification"),
        (lambda: torch.randn(40, 5, 1, 1), "classification"),
        (lambda: torch.randn(40, 1), "regression"),
        (lambda: torch.randn(40, 5, 6, 6).softmax(1), "segmentation"),
        (lambda: {"logits": torch.randn(40, 5, 6, 6)}, "segmentation"),
        (lambda: F.log_softmax(torch.randn(40, 6, 5), 2), "token_classification"),
        (lambda: torch.randn(40, 6, 5), "unknown"),
        (lambda: {"logits": torch.randn(40, 6, 5), "boxes": torch.rand(40, 6, 4)}, "unknown"),
    ],
)
def test_without_labels_a_task_needs_evidence_in_the_outputs(make, task):
    outputs = make()
    assert figures_of(outputs, outputs).task == task


def test_labels_of_something_else_are_left_out_and_the_report_says_so():
    head = detector_head(40, 30)
    figures = figures_of(head, head, torch.rand(40, 3, 5))
    assert (figures.task, figures.labelled) == ("unknown", False)
    assert "The labels were not used" in figures.notes[0]


def test_padding_does_not_count_in_the_output_error():
    values, mask = torch.randn(40, 6, 5), torch.arange(6).expand(40, 6) < 4
    changed = (values * 1.01).masked_fill(~mask[..., None], 99)
    original, candidate = (
        Net(lambda self, rows, attention_mask, t=t: t[rows]) for t in (values, changed)
    )
    report = audit(original, candidate, {"rows": torch.arange(40), "attention_mask": 1.0 * mask})
    assert report["drop"] == relative_error(values[mask], changed[mask])
