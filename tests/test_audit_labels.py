"""Labels are read rightly or refused, and an original at chance never passes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from audited import audit_outputs, drop_of, figures_of, logits_for
from nets import mlp, same_weights

import secateurs as sec

CLASSES = torch.arange(400) % 2
CODINGS = {
    "-1 and +1": 2 * CLASSES - 1,
    "-1.0 and +1.0": 2.0 * CLASSES - 1,
    "1 and 2": CLASSES + 1,
    "smoothed": 0.9 * CLASSES + 0.05,
}
OUTPUTS = {
    "two logits": lambda classes: logits_for(classes, 2),
    "one logit": lambda classes: 8.0 * classes[:, None] - 4,
    "one probability": lambda classes: 0.8 * classes + 0.1,
}


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("output", OUTPUTS)
def test_two_classes_in_any_coding(output, coding):
    perfect, constant = (OUTPUTS[output](each) for each in (CLASSES, torch.ones_like(CLASSES)))
    figures = figures_of(perfect, constant, CODINGS[coding])
    assert (figures.task, figures.verdict, figures.ignored_labels) == (
        "classification",
        "fail",
        None,
    )
    assert (figures.original.metric, figures.candidate.metric) == (1, 0.5)


@pytest.mark.parametrize(
    "soften",
    [
        lambda rows: 0.9 * rows + 0.1 / 4,
        lambda rows: (0.9 * rows).clamp(min=0.01),
        lambda rows: 2 * rows - 1,
        lambda rows: (3 * rows + torch.rand(400, 4)).softmax(1),
    ],
    ids=["smoothed", "smoothed without a sum of 1", "-1 and +1", "soft"],
)
def test_rows_that_are_not_quite_one_hot(soften):
    classes = torch.arange(400) % 4
    before, after = logits_for(classes, 4), logits_for(classes.clamp(max=2), 4)
    drop = drop_of(before, after, soften(F.one_hot(classes)))
    assert (drop.name, drop.original, drop.candidate) == ("accuracy", 1, 0.75)


def test_outputs_that_approximate_their_labels_stay_regression():
    shares = torch.randn(100, 3).softmax(1)
    for labels in (shares, CLASSES[:, None] + 1.0):
        outputs = labels + 0.01 * torch.randn_like(labels)
        assert figures_of(outputs, outputs, labels).task == "regression"


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("coding", ["-1 and +1", "1 and 2"])
def test_sorted_labels_that_hide_their_coding_at_first_are_refused(coding, descending):
    labels, order = CODINGS[coding].repeat(2).sort(descending=descending)
    logits = logits_for(CLASSES.repeat(2)[order], 2)
    with pytest.raises(sec.SecateursError, match=r"-1 and \+1 only|There is a label 2"):
        drop_of(logits, logits, labels)


def test_a_third_value_after_two_is_refused():
    labels = torch.cat([CODINGS["-1 and +1"][:-1], torch.tensor([0])])
    with pytest.raises(sec.SecateursError, match="a later one is 0"):
        drop_of(logits_for(CLASSES, 2), logits_for(CLASSES, 2), labels)


@pytest.mark.parametrize("mark", [-1, -100, torch.nan])
def test_ignored_labels_are_counted(mark):
    logits, labels = logits_for(CLASSES, 2), CLASSES.float()
    labels[:31] = mark
    report = audit_outputs(logits, logits, labels)
    assert (report["ignored_labels"], report["predictions"]) == (31, 369)


def test_training_reads_coded_labels_as_the_audit_does():
    teacher, student, x = mlp(4, 8, 1), mlp(4, 8, 1), torch.randn(64, 4)
    plain, coded = (
        sec.distill(student, teacher, (x, labels[:64]), steps=3, progress=False)
        for labels in (CLASSES, CODINGS["1 and 2"])
    )
    assert same_weights(plain, coded)
    assert not same_weights(plain, student)


def test_training_needs_no_defined_metric():
    teacher, student, data = (
        mlp(4, 8, 1),
        mlp(4, 8, 1),
        (torch.randn(64, 4), torch.full((64,), 4.0)),
    )
    assert not same_weights(sec.distill(student, teacher, data, steps=3, progress=False), student)


UNRELATED = {
    "classes": lambda: (torch.randn(400, 4), torch.randint(4, (400,))),
    "swapped classes": lambda: (logits_for(CLASSES, 2), 1 - CLASSES),
    "one wrong class": lambda: (logits_for(0 * CLASSES, 3), 0 * CLASSES + 1),
    "rare class never found": lambda: (-torch.ones(400, 1), (torch.arange(400) < 12).long()),
    "tokens": lambda: (torch.randn(90, 5, 4), torch.randint(4, (90, 5))),
    "pixels": lambda: (torch.randn(9, 3, 20, 20), torch.randint(3, (9, 20, 20))),
    "multilabel": lambda: (torch.randn(200, 4), torch.randint(2, (200, 4))),
    "vocabulary": lambda: (torch.randn(9, 5, 5001), torch.randint(5001, (9, 5))),
    "quantities": lambda: (torch.randn(90, 2), 50 + torch.randn(90, 2)),
}


@pytest.mark.parametrize("case", UNRELATED)
def test_an_original_at_chance_never_passes(case):
    outputs, labels = UNRELATED[case]()
    figures = figures_of(outputs, outputs, labels, max_drop=0.5)
    assert (figures.verdict, figures.original_at_chance) == ("undecided", True)
    assert "labels or the preprocessing" in figures.notes[0]
    assert drop_of(outputs, outputs, labels).at_chance


@pytest.mark.parametrize(
    ("examples", "positives", "sensitivity", "specificity"),
    [(6, 0.5, 0.7, 0.7), (40, 0.5, 0.85, 0.85), (500, 0.03, 0.8, 0.9), (200, 0.005, 0.7, 0.99)],
    ids=["tiny", "small", "less accurate than the largest class", "hardly any positives"],
)
def test_a_useful_model_is_rarely_said_to_be_at_chance(
    examples, positives, sensitivity, specificity
):
    accused = []
    for _ in range(50):
        labels, luck = (torch.rand(examples) < positives).long(), torch.rand(examples)
        answers = torch.where(labels == 1, luck < sensitivity, luck > specificity).long()
        accused.append(drop_of(answers, answers, labels, batch_size=500).at_chance)
    assert np.mean(accused) <= 0.04


def test_probabilities_can_be_useful_where_the_likeliest_class_is_not():
    labels = (torch.arange(400) < 20).long()
    risk = 0.01 + 0.3 * labels
    assert drop_of(risk, risk, labels).at_chance
    assert not drop_of(risk, risk, labels, "nll").at_chance


@pytest.mark.parametrize(
    ("labels", "metric", "message"),
    [
        (torch.arange(400) % 3 + 1, None, "label 3, but the model has 3 classes"),
        (torch.full((400,), -100), None, "No label counts"),
        (torch.zeros(400, 7), None, "do not fit"),
        (CLASSES, "top5", "does not apply"),
        (torch.full((400, 3), 2.5), None, "undefined for the original"),
    ],
)
def test_a_drop_that_cannot_be_measured_is_an_error(labels, metric, message):
    outputs = torch.randn(400, 3)
    with pytest.raises(sec.SecateursError, match=message):
        drop_of(outputs, outputs, labels, metric)
