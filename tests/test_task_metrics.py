"""Each task's own metric gives its library's value, with an interval over the right unit."""

import itertools
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score
from task_models import (
    LETTERS,
    TAGS,
    Lookup,
    audited,
    ctc_tokenizer,
    notes,
    numbered,
    perturbed,
    sentences,
    tiny_bert,
    tiny_whisper,
    values,
    word_tokenizer,
)
from torch.utils.data import DataLoader, Dataset, TensorDataset

import secateurs as sec
from secateurs._audit.task_metrics import TASK_METRICS
from secateurs._audit.task_metrics.interface import Prediction, TaskContext
from secateurs._audit.task_metrics.ranking import reciprocal_rank

pytestmark = pytest.mark.usefixtures("quick_timing")


def tagged(count=60, length=12):
    """Labels that are mostly "O", and two models' logits, of which the second are noisier."""
    labels = torch.randint(5, (count, length)) * (torch.rand(count, length) < 0.3)
    exact = 4 * F.one_hot(labels, 5).float()
    labels[:, -2:] = -100
    return labels, exact + torch.randn_like(exact), exact + 1.5 * torch.randn_like(exact)


def tag_names(ids):
    return [[TAGS[each] for each in row] for row in ids.tolist()]


def test_entity_f1_is_seqevals():
    f1_score = pytest.importorskip("seqeval.metrics").f1_score
    labels, old, new = tagged()
    report = audited(old, new, (numbered(60, 1), labels), metric="entity_f1", class_names=TAGS)
    truth = tag_names(labels[:, :-2])
    wanted = [f1_score(truth, tag_names(each.argmax(2)[:, :-2])) for each in (old, new)]
    assert values(report) == pytest.approx(wanted)
    assert report["verdict"] == "fail" and "60 sentences" in notes(report)

    report = audited(old, new, numbered(60, 1), metric="entity_f1", class_names=TAGS)
    wanted = f1_score(tag_names(old.argmax(2)), tag_names(new.argmax(2)))
    assert values(report) == pytest.approx((1, wanted)) and not report["labelled"]


def test_entity_f1_stands_beside_token_accuracy_with_a_warning():
    pytest.importorskip("seqeval")
    labels, old, new = tagged()
    model = Lookup(old)
    model.id2label = dict(enumerate(TAGS))
    report = audited(model, new, (numbered(60, 1), labels))
    assert (report["metric_name"], report["task_metric"]["name"]) == ("accuracy", "entity_f1")
    assert report["task_metric"]["drop"] > report["drop"] and "Warning" in notes(report)
    assert "Warning" not in notes(audited(model, old, (numbered(60, 1), labels)))


def test_words_and_their_tags_are_tokenized():
    f1_score = pytest.importorskip("seqeval.metrics").f1_score
    model, tokenizer = (
        tiny_bert("ForTokenClassification", id2label=dict(enumerate(TAGS))),
        word_tokenizer(),
    )
    other = perturbed(model, 0.1)
    words = [[*text.split(), "as"] for text in sentences(20)]  # "as" is "a" and "##s"
    tokens = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    old, new = (tag_names(each(**tokens).logits.argmax(2)[:, 1:-2]) for each in (model, other))
    for data in words, (words, old):
        report = audited(model, other, data, metric="entity_f1", tokenizer=tokenizer)
        assert values(report) == pytest.approx((1, f1_score(old, new)))


def test_a_missing_library_is_an_error_only_for_the_named_metric(monkeypatch):
    monkeypatch.setitem(sys.modules, "seqeval", None)
    labels, old, new = tagged()
    with pytest.raises(sec.SecateursError, match=r"secateurs\[metrics\]"):
        audited(old, new, (numbered(60, 1), labels), metric="entity_f1", class_names=TAGS)
    report = audited(old, new, (numbered(60, 1), labels), class_names=TAGS)
    assert report["metric_name"] == "accuracy" and "secateurs[metrics]" in notes(report)


def ranked(queries=30, candidates=14):
    labels = F.one_hot(torch.randint(candidates, (queries,)), candidates).float()
    old = 2 * labels + torch.randn_like(labels)
    return labels, old, old + torch.randn_like(old)


def mean_reciprocal_rank(labels, scores):
    return (1 / (labels.gather(1, scores.argsort(1, descending=True)).argmax(1) + 1)).mean().item()


@pytest.mark.parametrize("metric", ["mrr", "ndcg@10"])
def test_ranking_is_by_query_in_any_order_of_the_examples(metric):
    labels, old, new = ranked()
    labels[0] = 0
    order = torch.randperm(labels.numel())
    data = numbered(labels.numel(), 1)[order], labels.flatten()[order]
    queries = [f"query {number // 14}" for number in order.tolist()]
    models = old.reshape(-1, 1), new.reshape(-1, 1)
    report = audited(*models, data, metric=metric, queries=queries)
    measure = mean_reciprocal_rank if metric == "mrr" else lambda *x: ndcg_score(*x, k=10)
    assert values(report) == pytest.approx([measure(labels[1:], each[1:]) for each in (old, new)])
    assert "29 queries" in notes(report) and "1 of 30 queries" in notes(report)

    report = audited(*models, data[0], metric=metric, queries=queries)
    places = old.argsort(1, descending=True).argsort(1)
    relevance = ((1 if metric == "mrr" else 10) - places).clamp(min=0)
    assert values(report) == pytest.approx((1, measure(relevance, new)))


def test_tied_scores_count_as_in_a_random_order():
    relevance, scores = np.array([0, 1, 0, 1, 0, 1]), np.array([3.0, 2, 2, 2, 2, 1])
    ranks = [2 + order.index(1) for order in itertools.permutations([1, 0, 1, 0])]
    assert reciprocal_rank(relevance, scores) == pytest.approx(np.mean(1 / np.array(ranks)))


def test_queries_bring_mrr_beside_the_default_and_must_fit_the_data():
    labels, old, new = ranked()
    models, queries = (old.reshape(-1, 1), new.reshape(-1, 1)), np.arange(420) // 14
    data = numbered(420, 1), labels.flatten()
    beside = audited(*models, data, queries=queries)["task_metric"]
    assert beside["name"] == "mrr"
    assert beside["candidate"] == pytest.approx(mean_reciprocal_rank(labels, new))
    shuffling = DataLoader(TensorDataset(*data), 64, shuffle=True)
    for given, wrong, message in [
        (data, None, "queries="),
        (data, queries[:-1], "419 values"),
        ([data], [*queries, 0], "421 values"),
        (data, range(420), "nothing to rank"),
        (shuffling, queries, "shuffles"),
    ]:
        with pytest.raises(sec.SecateursError, match=message):
            audited(*models, given, metric="mrr", queries=wrong)


def test_spearman_is_scipys_also_for_each_subgroup():
    labels = torch.rand(80)
    old, new = (labels + size * torch.randn(80) for size in (0.1, 0.4))
    data, groups = (numbered(80, 1), labels), np.arange(80) // 40
    report = audited(old, new, data, metric="spearman", subgroups=groups)
    assert values(report) == pytest.approx([spearmanr(labels, s).statistic for s in (old, new)])
    second = report["subgroups"][0]["groups"][1]["candidate"]["metric"]
    assert second == pytest.approx(spearmanr(labels[40:], new[40:]).statistic)
    report = audited(old, new, data[0], metric="spearman")
    assert values(report) == pytest.approx((1, spearmanr(old, new).statistic))


def test_an_original_at_chance_or_a_candidate_with_nan_never_passes():
    scores = torch.rand(400)
    data = numbered(400, 1), scores
    assert audited(scores, scores, data, metric="spearman")["verdict"] == "pass"
    report = audited(-scores, -scores, data, metric="spearman")
    assert report["verdict"] == "undecided" and "chance" in notes(report)
    relevant, queries = torch.arange(400) % 4 == 0, np.arange(400) // 4
    backwards = (scores - 2 * relevant)[:, None]
    report = audited(
        backwards, backwards, (data[0], relevant), queries=queries, metric="output_error"
    )
    assert report["verdict"] == "undecided" and "original's mrr is 0.25" in notes(report)
    broken = scores.index_fill(0, scores.argmin(), torch.nan)
    assert audited(scores, broken, data, metric="spearman")["verdict"] == "fail"


class TakesOneDict(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, features: dict[str, torch.Tensor]):
        states = self.encoder(**features).last_hidden_state
        return {"sentence_embedding": (states * features["attention_mask"][..., None]).sum(1)}


def test_a_bi_encoder_embeds_each_text_of_a_pair():
    model, tokenizer = tiny_bert("Model"), word_tokenizer()
    other, first, second = perturbed(model, 0.1), sentences(24), sentences(24, 9)

    def cosines(encoder):
        tokens = (tokenizer(texts, return_tensors="pt") for texts in (first, second))
        return F.cosine_similarity(
            *(encoder(**t).last_hidden_state.mean(1) for t in tokens)
        ).detach()

    labels = cosines(model) + 0.05 * torch.randn(24)
    data = list(zip(first, second, strict=True)), labels
    wanted = [spearmanr(labels, cosines(each)).statistic for each in (model, other)]
    options = {"tokenizer": tokenizer, "subgroups": np.arange(24) // 12}
    assert values(audited(model, other, data, metric="spearman", **options)) == pytest.approx(
        wanted
    )
    wrapped = audited(TakesOneDict(model), TakesOneDict(other), data, metric="spearman", **options)
    assert values(wrapped) == pytest.approx(wanted)
    report = audited(model, other, data, tokenizer=tokenizer)
    assert report["metric_name"] == "cosine"
    assert report["task_metric"]["candidate"] == pytest.approx(wanted[1])


@pytest.mark.parametrize("peak", [1, 255])
def test_psnr_is_the_mean_over_the_images(peak):
    psnr = pytest.importorskip("torchmetrics.functional.image").peak_signal_noise_ratio
    clean = peak * torch.rand(12, 3, 8, 8)
    old, new = (
        clean + peak * n * torch.rand(12, 1, 1, 1) * torch.randn_like(clean) for n in (0.05, 0.1)
    )
    options = {"data_range": float(peak), "dim": (1, 2, 3)}
    report = audited(old, new, (numbered(12, 1), clean), metric="psnr", max_drop=0.5)
    assert values(report) == pytest.approx(
        [psnr(x, clean, **options).item() for x in (old, new)], 1e-5
    )
    report = audited(old, new, numbered(12, 1), metric="psnr")
    assert values(report) == pytest.approx((60, psnr(new, old, **options).item()), 1e-5)


def detections(count=12):
    """Each image's objects, and two detectors' outputs in torchvision's form."""
    starts = 40 * torch.rand(count, 4, 2)
    boxes = torch.cat([starts, starts + 8 + 16 * torch.rand(count, 4, 2)], 2)
    classes = torch.randint(3, (count, 4))
    crowds = torch.tensor([0, 0, 0, 1])
    targets = [
        {"boxes": boxes[n, : n % 5], "labels": classes[n, : n % 5], "iscrowd": crowds[: n % 5]}
        for n in range(count)
    ]

    def detector(noise):
        moved, scores = boxes + noise * torch.randn_like(boxes), torch.rand(count, 4)
        return [
            {"boxes": moved[n], "scores": scores[n], "labels": classes[n]} for n in range(count)
        ]

    return targets, detector(0.3), detector(1.0)


def coco_map(found, targets):
    pytest.importorskip("pycocotools")
    # COCO's own thresholds. The default ones of torchmetrics are rounded to float32.
    detection = pytest.importorskip("torchmetrics.detection")
    metric = detection.MeanAveragePrecision(rec_thresholds=np.linspace(0, 1, 101).tolist())
    return metric(found, targets)["map"].item()


def stacked(found):
    return {name: torch.stack([each[name] for each in found]) for name in found[0]}


class Images(Dataset):
    def __init__(self, targets):
        self.targets = targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return torch.full((1, 64, 64), float(index)), self.targets[index]


def test_map_is_cocos_for_each_form_of_data():
    targets, old, new = detections()
    images, wanted = numbered(12, 1, 64, 64), [coco_map(each, targets) for each in (old, new)]
    batches = [(images[:5], targets[:5]), (images[5:], targets[5:])]
    records = [{"image": batch, "objects": objects} for batch, objects in batches]
    for data, unpack in [
        ((images, targets), None),
        (Images(targets), None),
        (iter(batches), None),
        (tuple(batches), None),
        (records, ("image", "objects")),
    ]:
        report = audited(old, new, data, metric="map", unpack=unpack)
        assert values(report) == pytest.approx(wanted, 1e-5)
        assert report["drop_interval"][0] < report["drop"] < report["drop_interval"][1]


def test_unreadable_boxes_are_not_blamed_on_unpack():
    targets, found, _ = detections()
    batches = [(numbered(12, 1, 64, 64), [{"boxes": each["boxes"]} for each in targets])]
    with pytest.raises(sec.SecateursError, match=r"^An image's label must hold"):
        audited(found, found, batches, metric="map")


def test_map_reads_each_kind_of_detector():
    targets, found, _ = detections()
    for each in found:
        each["scores"] = 0.5 + each["scores"] / 2.1
    whole, wanted = stacked(found), coco_map(found, targets)
    boxes, scores = whole["boxes"], whole["scores"][..., None]
    centred = torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], 2)
    by_class = F.one_hot(whole["labels"], 3) * scores
    detr = {
        "logits": F.pad(torch.cat([by_class, 1 - scores], 2).log(), (0, 0, 0, 8), value=-20),
        "pred_boxes": F.pad(centred / 64, (0, 0, 0, 8)),
    }
    detr["logits"][:, 4:, 3] = 0  # eight queries that find nothing
    yolo = F.pad(torch.cat([centred, by_class], 2).mT, (0, 8))
    rows = torch.cat([boxes, scores, whole["labels"][..., None]], 2)
    for outputs in whole, detr, yolo, rows:
        report = audited(outputs, outputs, (numbered(12, 1, 64, 64), targets), metric="map")
        assert values(report) == pytest.approx((wanted, wanted), 1e-5)


def test_a_detector_whose_scores_collapse_fails():
    targets, found, _ = detections()
    faint = [each | {"scores": each["scores"] / 10} for each in found]
    images = numbered(12, 1, 64, 64)
    report = audited(found, faint, (images, targets), metric="map", max_drop=0.5)
    assert report["drop"] == 0 and report["verdict"] == "fail" and "collapsed" in notes(report)
    assert values(audited(found, faint, images, metric="map")) == pytest.approx((1, 0))


def ctc_logits(texts, frames=40):
    """Each letter lasts two frames, and a blank follows it."""
    ids = [[n for c in t.replace(" ", "|") for n in (*[LETTERS.index(c)] * 2, 0)] for t in texts]
    padded = torch.tensor([row + [0] * (frames - len(row)) for row in ids])
    return F.one_hot(padded, len(LETTERS)).float()


def test_wer_decodes_ctc_and_ignores_case_and_punctuation(tmp_path):
    wer = pytest.importorskip("jiwer").wer
    truth = ["ALL GOOD", "SEE A BEE", "NO"]
    old, new = ["ALL GOOD", "SEE A BE", "NO"], ["AL GOOD TOO", "SEE BE", ""]
    tokenizer = ctc_tokenizer(tmp_path)
    options = {"metric": "wer", "tokenizer": tokenizer}
    ids = tokenizer(truth, padding=True, return_tensors="pt")
    for labels in (
        ["All good!", "See a-bee,", "no"],
        ids.input_ids.masked_fill(ids.attention_mask == 0, -100),
    ):
        report = audited(ctc_logits(old), ctc_logits(new), (numbered(3, 1), labels), **options)
        assert values(report) == pytest.approx((wer(truth, old), wer(truth, new)))
        assert report["drop"] > 0
    report = audited(ctc_logits(old), ctc_logits(new), numbered(3, 1), **options)
    assert values(report) == pytest.approx((0, wer(old, new)))
    with pytest.raises(sec.SecateursError, match="tokenizer="):
        audited(ctc_logits(old), ctc_logits(new), numbered(3, 1), metric="wer")


@pytest.mark.parametrize("draft", [0, 6, None])
def test_an_encoder_decoder_generates_greedily_whatever_the_draft(draft):
    wer = pytest.importorskip("jiwer").wer
    model, tokenizer, audio = tiny_whisper(), word_tokenizer(), torch.randn(3, 4, 16)
    tokenizer.eos_token = "[SEP]"
    other = perturbed(model, 0.1)

    def transcripts(speller):
        ids = torch.full((3, 1), 2)
        for _ in range(9):
            logits = speller(audio, decoder_input_ids=ids).logits
            ids = torch.cat([ids, logits[:, -1:].argmax(2)], 1)
        ids[(ids == 3).cumsum(1) > 0] = 0
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    prompt = F.pad(torch.randint(6, 30, (3, draft or 0)), (1, 0), value=2)
    data = {"input_features": audio, "decoder_input_ids": prompt, "labels": transcripts(model)}
    if draft is None:
        data = audio, transcripts(model)
    beside = audited(model, other, data, tokenizer=tokenizer)["task_metric"]
    wanted = wer(transcripts(model), transcripts(other))
    assert wanted > 0 and beside["name"] == "wer" and beside["labelled"]
    assert (beside["original"], beside["candidate"]) == pytest.approx((0, wanted))


def test_the_jackknifes_interval_covers_the_true_drop():
    random = np.random.default_rng(0)

    def draw(count):
        truth = random.normal(size=count)
        old = truth + 0.5 * random.normal(size=count)
        return truth, old, old + 0.5 * random.normal(size=count)

    truth, old, new = draw(200_000)
    drop = spearmanr(truth, old).statistic - spearmanr(truth, new).statistic
    covered = 0
    for _ in range(30):
        rows = [Prediction(*each) for each in zip(*draw(300), strict=True)]
        low, high = TASK_METRICS["spearman"].score(rows, TaskContext()).paired.interval
        covered += low <= drop <= high
        assert high - low < 0.12
    assert covered >= 27
