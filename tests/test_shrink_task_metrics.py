"""`shrink` steers by a task's own metric, and reports it."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from task_models import LETTERS, TAGS, ctc_tokenizer, notes, sentences, tiny_bert, word_tokenizer
from torch import nn

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")


def shrunk(model, data, **options):
    result = sec.shrink(model, data, target=sec.Target(runtime="torch"), progress=False, **options)
    return result.model, result.report.to_dict()


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs)).eval()


def ranking_job(queries=60, candidates=5):
    model, pairs = network(6, 1), torch.randn(queries * candidates, 6)
    best = model(pairs).reshape(queries, candidates).argmax(1)
    return model, pairs, F.one_hot(best, candidates).flatten(), np.arange(len(pairs)) // candidates


@pytest.mark.parametrize("streamed", [False, True])
def test_whole_queries_are_held_out(streamed):
    model, pairs, labels, queries = ranking_job()
    data = zip(pairs.split(7), labels.split(7), strict=True) if streamed else (pairs, labels)
    _, report = shrunk(model, data, params=0.5, metric="mrr", queries=queries)
    assert (report["evaluated_on"], report["examples"]) == ("held_out", 60)
    assert report["calibration_examples"] == 240 and "on 12 queries" in notes(report)
    assert report["original"]["metric"] == 1


def test_max_drop_is_in_mrr_on_whole_queries():
    model, pairs, labels, queries = ranking_job()
    options = {"eval_data": (pairs, labels), "metric": "mrr", "queries": queries}
    small, report = shrunk(model, torch.randn(200, 6), max_drop=0.2, **options)
    # The report gets every other query, and the search gets the rest.
    scores, relevant = small(pairs).reshape(60, 5)[1::2], labels.reshape(60, 5)[1::2]
    ranks = 1 + (scores > scores[relevant == 1][:, None]).sum(1)
    assert report["candidate"]["metric"] == pytest.approx((1 / ranks).mean().item())
    assert report["budget_met"] and report["examples"] == 150


def test_what_the_metric_cannot_read_is_refused_before_the_work(monkeypatch):
    monkeypatch.delattr("secateurs._api.traced_inputs.analyse")
    model, pairs, labels, queries = ranking_job()
    for options, message in [
        ({"metric": "mrr"}, "queries="),
        ({"metric": "mrr", "queries": queries[1:]}, "299 values"),
        ({"metric": "map"}, "cannot read detections"),
        ({"metric": "entity_f1"}, "id2label"),
        ({"metric": "wer", "tokenizer": "bert"}, "Hugging Face tokenizer"),
    ]:
        with pytest.raises(sec.SecateursError, match=re.escape(message)):
            shrunk(model, (pairs, labels), params=0.5, **options)


@pytest.mark.slow
def test_texts_are_shrunk_with_entity_f1_beside_the_default():
    model = tiny_bert("ForTokenClassification", id2label=dict(enumerate(TAGS)))
    _, report = shrunk(model, sentences(60), params=0.98, tokenizer=word_tokenizer())
    assert (report["metric_name"], report["task_metric"]["name"]) == ("agreement", "entity_f1")
    assert report["task_metric"]["original"] == 1


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), network(16, 18))

    def forward(self, images):
        found = self.body(images).reshape(-1, 3, 6)
        starts, sizes = found[..., :2].sigmoid(), 2 + found[..., 2:4].sigmoid()
        return {
            "boxes": torch.cat([starts, starts + sizes], 2),
            "scores": found[..., 4:].softmax(2),
        }


def test_boxes_serve_the_report_and_do_not_disturb_training():
    model, images = Detector().eval(), torch.randn(60, 1, 4, 4)
    found = model(images)
    targets = [
        {"boxes": boxes, "labels": scores.argmax(1)}
        for boxes, scores in zip(found["boxes"], found["scores"], strict=True)
    ]
    _, report = shrunk(model, (images, targets), params=0.7, metric="map", steps=2)
    assert report["labelled"] and report["original"]["metric"] == pytest.approx(1)
    assert 0.5 < report["candidate"]["metric"] <= 1


def test_transcripts_serve_the_report_and_do_not_disturb_training(tmp_path):
    model, audio = network(8, len(LETTERS)), 5 * torch.randn(60, 12, 8)
    model[2].bias.data[1:4] = -100  # the special tokens
    tokenizer = ctc_tokenizer(tmp_path)
    data = audio, tokenizer.batch_decode(model(audio).argmax(2))
    _, report = shrunk(model, data, params=0.7, metric="wer", tokenizer=tokenizer, steps=2)
    assert report["labelled"] and report["original"]["metric"] == 0 < report["drop"]
