"""Every task is recognised, and its figures agree with scikit-learn or a direct computation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from audited import audit, audit_outputs, logits_for, lookup, nudged
from nets import Net
from sklearn import metrics

import secateurs as sec
from secateurs._audit.drop import as_drop, measure_drop
from secateurs._audit.own_metric import compare_by_function
from secateurs._data.batches import Batch
from secateurs._data.calls import Call


def near(expected):
    return pytest.approx(float(expected), rel=1e-4, abs=1e-6)


def pair(*shape):
    before = 2 * torch.randn(*shape)
    return before, before + torch.randn(*shape)


def noisy_answers(logits, axis):
    return (logits + torch.randn_like(logits)).argmax(axis)


@pytest.mark.parametrize("form", ["logits", "probabilities", "one-hot", "float", "column"])
def test_classification(form):
    before, after = pair(700, 7)
    labels = noisy_answers(before, 1)
    given = {"one-hot": F.one_hot(labels), "float": labels * 1.0, "column": labels[:, None]}
    shown = after.softmax(1) if form == "probabilities" else after
    report = audit_outputs(before, shown, given.get(form, labels))
    found, answers, probabilities = report["candidate"], after.argmax(1), after.double().softmax(1)
    assert (report["task"], report["metric_name"]) == ("classification", "accuracy")
    assert found["metric"] == found["accuracy"] == near(metrics.accuracy_score(labels, answers))
    assert found["f1"] == near(metrics.f1_score(labels, answers, average="macro"))
    assert found["balanced_accuracy"] == near(metrics.balanced_accuracy_score(labels, answers))
    assert found["top5"] == near(metrics.top_k_accuracy_score(labels, after, k=5))
    assert found["nll"] == near(metrics.log_loss(labels, probabilities))
    assert found["brier"] == near((probabilities - F.one_hot(labels)).square().sum(1).mean())
    divergence = F.kl_div(probabilities.log(), before.double().softmax(1), reduction="batchmean")
    assert report["divergence"] == near(divergence)
    recalls = metrics.recall_score(labels, answers, average=None)
    assert [each["candidate"] for each in report["classes"]] == pytest.approx(recalls)


@pytest.mark.parametrize("squash", [torch.sigmoid, torch.flatten, torch.clone])
def test_binary(squash):
    before, after = pair(400, 1)
    labels = (before[:, 0] + torch.randn(400) > 0).float()
    found = audit_outputs(squash(before), squash(after), labels, metric="f1")["candidate"]
    assert found["metric"] == near(metrics.f1_score(labels, after > 0))
    assert found["brier"] == near(metrics.brier_score_loss(labels, after.sigmoid()))


def test_models_that_return_the_class_itself():
    labels = torch.arange(1200) // 300
    report = audit_outputs(labels, labels.clamp(max=2), labels)
    assert (report["candidate"]["accuracy"], report["harmed_classes"]) == (0.75, [3])


def test_multilabel():
    before, after = pair(400, 5)
    labels = (before + torch.randn(400, 5) > 1).float()
    after[:, 3] = -9
    report = audit_outputs(before, after, labels)
    assert report["task"] == "multilabel"
    assert report["candidate"]["accuracy"] == near(1 - metrics.hamming_loss(labels, after > 0))
    assert report["candidate"]["f1"] == near(metrics.f1_score(labels, after > 0, average="macro"))
    assert next(each for each in report["classes"] if each["class"] == 3)["candidate"] == 0


@pytest.mark.parametrize("width", [1, 3])
def test_regression(width):
    before, after = pair(300, width)
    before, after = (each + 50 * torch.arange(width) for each in (before, after))
    labels = before + 0.3 * torch.randn(300, width)
    report = audit_outputs(before, after, labels.squeeze(), metric="rmse", max_drop=0.1)
    found = report["candidate"]
    assert found["rmse"] == near(metrics.mean_squared_error(labels, after) ** 0.5)
    assert found["mae"] == near(metrics.mean_absolute_error(labels, after))
    assert found["r2"] == near(metrics.r2_score(labels, after, multioutput="variance_weighted"))
    assert report["drop"] == near(found["rmse"] - report["original"]["rmse"])
    assert report["verdict"] == "fail"
    assert "churn" not in report


@pytest.mark.parametrize("channels_first", [False, True])
def test_token_classification_leaves_out_ignored_tokens(channels_first):
    before, after = pair(60, 9, 4)
    labels = noisy_answers(before, 2).masked_fill(torch.rand(60, 9) < 0.3, -100)
    report = audit_outputs(*(t.mT if channels_first else t for t in (before, after)), labels)
    assert report["task"] == "token_classification"
    assert report["candidate"]["accuracy"] == near(
        (after.argmax(2) == labels)[labels >= 0].float().mean()
    )


def test_segmentation():
    before, after = pair(40, 4, 12, 12)
    labels = noisy_answers(before, 1)
    labels[:, 0] = 255
    report = audit_outputs(before, after, labels)
    known = labels != 255
    iou = metrics.jaccard_score(labels[known], after.argmax(1)[known], average="macro")
    assert (report["metric_name"], report["candidate"]["metric"]) == ("iou", near(iou))
    assert report["harmed_classes"] == [0, 1, 2, 3]
    larger = labels.repeat_interleave(2, 1).repeat_interleave(2, 2)
    assert audit_outputs(before, after, larger)["predictions"] == 4 * known.sum()


@pytest.mark.parametrize("shape", [(20, 1, 8, 8), (20, 8, 8)])
def test_a_binary_mask(shape):
    before, after = pair(20, 1, 8, 8)
    labels = (before > 1).float().reshape(shape)
    iou = metrics.jaccard_score(labels.flatten(), after.flatten() > 0)
    assert audit_outputs(before, after, labels)["candidate"]["iou"] == near(iou)


@pytest.mark.parametrize("labels", ["none", "as inputs", "shifted", "padded"])
def test_perplexity_is_that_of_the_models_own_loss(labels):
    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    other, tokens = nudged(model, 0.3), torch.randint(50, (30, 12))
    mask = torch.arange(12) < torch.randint(3, 13, (30, 1)) if labels == "padded" else tokens >= 0
    data = {"input_ids": tokens, "attention_mask": mask.long()}
    loss = other(**data, labels=tokens.masked_fill(~mask, -100)).loss.detach()
    given = {"as inputs": tokens, "shifted": F.pad(tokens[:, 1:], (0, 1), value=-100)}
    report = audit(model, other, data | ({"labels": given[labels]} if labels in given else {}))
    assert (report["metric_name"], report["candidate"]["metric"]) == (
        "perplexity",
        near(loss.exp()),
    )
    assert report["drop"] == near(report["candidate"]["metric"] - report["original"]["metric"])


def test_a_model_that_sees_ahead_is_no_language_model():
    def forward(self, tokens):
        return self.table(tokens) + self.table(tokens).mean(1, keepdim=True)

    model = Net(forward, table=torch.nn.Embedding(20, 20))
    assert audit(model, model, torch.randint(20, (9, 6)))["metric_name"] == "agreement"


def test_embeddings_are_searched_among_the_original_ones():
    before, after = (F.normalize(each) for each in pair(200, 16))
    report = audit_outputs(before, after)
    assert report["candidate"]["metric"] == near((before * after).sum(1).mean())
    old, new = (
        (q @ before.T).fill_diagonal_(-9).topk(10).indices.tolist() for q in (before, after)
    )
    recall = np.mean([len(set(a) & set(b)) / 10 for a, b in zip(old, new, strict=True)])
    assert report["candidate"]["recall@10"] == near(recall)
    # A rotation keeps the new vectors' own neighbours, and ruins the user's index.
    rotated = before @ torch.linalg.qr(torch.randn(16, 16)).Q
    assert audit_outputs(3 * before, rotated, task="embeddings")["candidate"]["recall@10"] < 0.3


def test_without_labels_it_is_agreement():
    before, after = pair(300, 5)
    report = audit_outputs(before, after)
    assert report["candidate"]["metric"] == near(
        (before.argmax(1) == after.argmax(1)).float().mean()
    )
    assert report["drop"] == near(report["churn"])
    assert not {"accuracy", "ece"} & report["candidate"].keys()
    with pytest.raises(sec.SecateursError, match="needs labels"):
        audit_outputs(before, after, metric="accuracy")


# Each case has the outputs' shape, and labels that follow from the outputs with some noise.
CASES = {
    "classes": ((300, 4), lambda outputs: noisy_answers(outputs, 1)),
    "tokens": ((90, 5, 4), lambda outputs: noisy_answers(outputs, 2)),
    "pixels": ((9, 3, 20, 20), lambda outputs: noisy_answers(outputs, 1)),
    "labels": ((90, 4), lambda outputs: (outputs > torch.randn(90, 4)).long()),
    "quantities": ((90, 2), lambda outputs: outputs + torch.randn(90, 2)),
    "vectors": ((300, 8), lambda outputs: None),
    "images": ((9, 3, 20, 20), lambda outputs: None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_model_against_itself_differs_by_exactly_nothing(case):
    shape, label = CASES[case]
    outputs = F.normalize(torch.randn(shape)) if case == "vectors" else torch.randn(shape)
    labels = label(outputs)
    report = audit_outputs(outputs, outputs, labels)
    before, after = (
        {k: v for k, v in report[s].items() if not k.endswith("_ms")}
        for s in ("original", "candidate")
    )
    assert before == after
    assert {report.get(key, 0) for key in ("drop", "churn", "divergence", "output_error")} == {0}
    assert report["harmed_classes"] == report["worst_examples"] == []
    assert report["verdict"] == "pass"


def test_the_drop_that_steers_a_search():
    labels = torch.arange(200) % 4
    before, after = logits_for(labels, 4), logits_for(labels.clamp(max=2), 4)
    broken = before.index_fill(0, torch.tensor([7]), torch.nan)

    def drop(outputs, labels, metric):
        batches = [Batch(Call((torch.arange(200),), {}), labels)]
        return measure_drop(lambda c: [before], lambda c: [outputs], batches, metric)

    assert (drop(after, labels, None).name, drop(after, labels, None).drop) == ("accuracy", 0.25)
    assert drop(after, labels, None).standard_error == near((0.25 * 0.75 / 200) ** 0.5)
    assert (drop(after, None, "accuracy").name, drop(after, None, None).drop) == ("agreement", 0.25)
    assert drop(after, labels, "nll").drop == near(1)
    assert drop(broken, labels, None).drop == np.inf
    models = [lambda: lookup(before), lambda: lookup(after)]
    paired = compare_by_function(lambda m, rows: m(rows)[:, 3], models, torch.arange(200), 0)
    own = as_drop("metric", paired)
    assert (own.name, own.drop, own.examples) == ("metric", 1, 200)
