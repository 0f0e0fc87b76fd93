"""Extractive question answering: its metrics, long contexts, and its files."""

import csv
import json

import pytest
import torch
import transformers
from nets import shrink
from task_models import WORDS, audited, notes, sentences, tiny_bert, values, word_tokenizer
from torch import nn
from users import run

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")


class Pointer(nn.Module):
    """Answers with the span from one letter to another, and declines if there is none."""

    def __init__(self, first, last):
        super().__init__()
        self.ends = WORDS.index(first), WORDS.index(last)

    def forward(self, input_ids, attention_mask):
        start, end = (5.0 * (input_ids == each) + (input_ids == 2) for each in self.ends)
        return {"start_logits": start, "end_logits": end}


def short_tokenizer():
    tokenizer = word_tokenizer()
    tokenizer.model_max_length = 24
    return tokenizer


def asked(data, metric="squad_f1", **options):
    models = Pointer("x", "z"), Pointer("x", "y")
    return audited(*models, data, tokenizer=short_tokenizer(), metric=metric, **options)


def test_answers_are_scored_as_squad_does():
    pairs = [("x z q", "b c X, y z d")] * 4  # The question's own letters are no answer.
    answers = ["x y z", ["A x y!", "b"], {"text": ["c"]}, [{"text": "y z d"}]]
    report = asked((pairs, answers))
    assert values(report) == pytest.approx(((1 + 0.8 + 0 + 2 / 3) / 4, (0.8 + 1 + 0 + 0.4) / 4))
    assert values(asked((pairs, answers), "exact_match")) == (0.25, 0.25)
    assert report["candidate"]["exact_match"] == 0.25
    without_answers = asked(pairs)
    assert (without_answers["labelled"], values(without_answers)) == (
        False,
        pytest.approx((1, 0.8)),
    )


def test_an_answer_is_found_anywhere_in_a_long_context():
    pairs = [("q", "b " * before + "x y z" + " c" * (60 - before)) for before in range(61)]
    report = asked((pairs, ["x y z"] * 61), subgroups=[n < 30 for n in range(61)])
    assert values(report) == pytest.approx((1, 0.8))
    assert "on 61 questions" in notes(report)
    assert [each["drop"] for each in report["subgroups"][0]["groups"]] == pytest.approx([0.2] * 2)


def test_a_model_may_decline_where_some_questions_have_no_answer():
    records = [
        {"question": "q", "context": "b x y z", "answers": {"text": ["x y z"]}},
        {"question": "q", "context": "b c d", "answers": {"text": []}},
    ]
    assert values(asked(records, "exact_match")) == (1, 0.5)


def test_what_is_refused():
    with pytest.raises(sec.SecateursError, match="need the raw texts"):
        audited(nn.Identity(), nn.Identity(), torch.zeros(4, 2), metric="squad_f1")
    with pytest.raises(sec.SecateursError, match="Example 0 must be a pair"):
        asked(["a question alone"])
    with pytest.raises(sec.SecateursError, match="over 1,000,000 characters"):
        asked([("q", "b " * 10**6)])


def test_shrink_holds_out_whole_questions_and_judges_by_the_spans():
    pairs = [*zip(sentences(40, 3), sentences(40, 40), strict=True)]
    model = tiny_bert("ForQuestionAnswering")
    report = shrink(model, pairs, params=0.9, tokenizer=short_tokenizer()).report.to_dict()
    assert (report["task"], report["metric_name"]) == ("question_answering", "squad_f1")
    assert "on 8 questions, against the original's answers" in notes(report)
    assert report["examples"] == 8 * 4


def test_the_files_that_people_keep_questions_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = tiny_bert("ForQuestionAnswering"), word_tokenizer()
    model.save_pretrained("m")
    tokenizer.save_pretrained("m")
    rows = [*zip(sentences(12, 3), sentences(12, 8), strict=True)]
    rows = [(question, context, context[:5]) for question, context in rows]
    expected = audited(
        model, model, ([row[:2] for row in rows], [row[2] for row in rows]), tokenizer=tokenizer
    )["original"]["metric"]
    assert 0 < expected < 1

    paragraphs = [
        {"context": context, "qas": [{"question": question, "answers": [{"text": answer}]}]}
        for question, context, answer in rows
    ]
    squad = {"version": "1.1", "data": [{"title": "t", "paragraphs": paragraphs}]}
    (tmp_path / "squad.json").write_text(json.dumps(squad))
    records = [{"question": q, "context": c, "answers": {"text": [a]}} for q, c, a in rows]
    (tmp_path / "flat.jsonl").write_text("\n".join(map(json.dumps, records)))
    printed = "{{'text': array(['{}'], dtype=object), 'answer_start': array([0])}}"
    for name, column, cell in ("plain.csv", "Answer", "{}"), ("printed.csv", "answers", printed):
        with (tmp_path / name).open("w", newline="") as file:
            cells = [(question, context, cell.format(answer)) for question, context, answer in rows]
            csv.writer(file).writerows([("question", "context", column), *cells])

    def report_of(command):
        return json.loads(run(f"{command} --runtime torch --json -q").stdout)

    for name in ("squad.json", "flat.jsonl", "plain.csv", "printed.csv"):
        assert values(report_of(f"audit hf:m hf:m --data {name}")) == (expected, expected)
    assert values(report_of("audit hf:m hf:m --data squad.json --no-labels")) == (1, 1)
    files = "--data squad.json --eval-data flat.jsonl"
    shrunk = report_of(f"shrink hf:m {files} --params 0.95 --methods prune --uniform -o small")
    assert values(report_of("audit hf:m small --data plain.csv")) == values(shrunk)
    assert transformers.AutoModelForQuestionAnswering.from_pretrained("small")
    (tmp_path / "texts.txt").write_text("a b c")
    assert "'question' and 'context'" in run("audit hf:m hf:m --data texts.txt").stderr
