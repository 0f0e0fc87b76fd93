"""Spreadsheets with totals, merged cells and headers of two rows, and inputs of extreme size."""

import csv
import gzip
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import transformers
from PIL import Image
from users import as_lists, examples_of, labels_of, text_model, timm_model, vision_transformer

import secateurs as sec

HEADER = ["name", "a", "b", "target"]
ROWS = [[f"n{n}", 10 + n * 1.25, 3 - n, n % 3 + 0.5] for n in range(12)]
FEATURES = {"input_column": ["a", "b"]}
both_formats = pytest.mark.parametrize("ending", ["xlsx", "csv"])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("linear.py").write_text("from torch import nn\ndef build(): return nn.Linear(2, 1)\n")


def sheet(ending, rows, merged=()):
    if ending == "csv":
        with Path("a.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        return Path("a.csv")
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for area in merged:
        workbook.active.merge_cells(area)
    workbook.save("a.xlsx")
    return Path("a.xlsx")


def numbers_in(file):
    ((inputs, labels),) = as_lists(examples_of("linear.py:build", file, **FEATURES))
    return [[*x, y] for x, y in zip(inputs, labels, strict=True)]


def summary(caption, rows, how=np.sum):
    return [caption, *how([row[1:] for row in rows], axis=0).round(2).tolist()]


WITH_TOTALS = {
    "sums": [*ROWS, summary("Total", ROWS)],
    "no caption": [*ROWS, summary("", ROWS)],
    "another language": [*ROWS, summary("合計", ROWS)],
    "sums and means": [*ROWS, summary("SUM:", ROWS), summary("Average", ROWS, np.mean)],
    "means": [*ROWS, summary("Mean", ROWS, np.mean)],
    "one column": [*ROWS, ["Total", "", "", summary("", ROWS)[3]]],
    "out of date": [*ROWS, summary("Total", ROWS * 2)],
    "formulas without values": [*ROWS, ["Total", "", "", ""]],
    "subtotals": [
        *(*ROWS[:4], summary("East Total", ROWS[:4])),
        *(*ROWS[4:], summary("West Total", ROWS[4:])),
        summary("Grand Total", ROWS),
    ],
}


@both_formats
@pytest.mark.parametrize("name", WITH_TOTALS)
def test_a_row_of_totals_is_no_example(ending, name):
    with pytest.warns(UserWarning, match=rf"a\.{ending}.* holds totals") as caught:
        assert numbers_in(sheet(ending, [HEADER, *WITH_TOTALS[name]])) == [x[1:] for x in ROWS]
    assert len(caught) == 1


@both_formats
def test_an_example_that_resembles_a_row_of_totals_stays(ending, bert):
    rows = [*ROWS, ["Total", 12, 1, 2.5]]
    reviews = [["bad", 0]] * 5 + [["Average", 0], ["good", 1], ["Total", 1]]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert numbers_in(sheet(ending, [HEADER, *rows])) == [x[1:] for x in rows]
        file = sheet(ending, [["text", "label"], *reviews])
        assert labels_of(examples_of(bert, file)) == [label for _, label in reviews]


@both_formats
@pytest.mark.parametrize(
    "header",
    [
        [HEADER, ["", "kg", "(cm)", "-"]],
        [["Details", "Values", "", ""], HEADER],
        [["name", "Features", "", "target"], ["", "a", "b", ""]],
        [["Item", "Input", "Input", "Label"], HEADER],
        [["May's report"], [], HEADER, ["-", "y", "m", "%"]],
    ],
    ids=range(5),
)
def test_a_header_of_two_rows(ending, header):
    assert numbers_in(sheet(ending, [*header, *ROWS])) == [x[1:] for x in ROWS]


def test_a_first_example_with_a_gap_is_not_taken_for_units():
    with pytest.raises(sec.SecateursError, match="line 2 has 'n/a' in 'a'"):
        numbers_in(sheet("csv", [HEADER, ["first", "n/a", 1, 0.5], *ROWS]))


def test_thousands_points_beside_decimal_commas_are_refused():
    Path("a.csv").write_text("a;b;y\n1.234;2;0\n3;4;1\n")
    assert numbers_in(Path("a.csv"))[0][0] == pytest.approx(1.234)
    Path("a.csv").write_text("a;b;y\n1.234;2;0\n3;4,5;1\n")
    with pytest.raises(sec.SecateursError, match=r"line 2 has 1\.234.*thousands"):
        numbers_in(Path("a.csv"))


RANKING = [
    ["qid", "question", "answer", "label"],
    *(["Q1", "good", "film", 1], ["", "", "bad", 0], ["", "", "very", ""]),
    *(["Q2", "bad", "film", 0], ["", "", "good", 1]),
]


def test_merged_cells_hold_their_value_in_every_row(bert):
    file = sheet("xlsx", RANKING, ["A2:A4", "B2:B4", "D3:D4", "A5:A6", "B5:B6"])
    dataset = examples_of(bert, file, query_column="qid", subgroup_column="question")
    assert dataset.queries() == ["Q1"] * 3 + ["Q2"] * 2
    assert dataset.subgroups() == ["good"] * 3 + ["bad"] * 2
    assert dataset.texts_and_labels()[1] == [1, 0, 0, 0, 1]


@both_formats
def test_blank_cells_are_not_one_group(ending, bert):
    dataset = examples_of(bert, sheet(ending, RANKING), query_column="qid", subgroup_column="qid")
    for groups in (dataset.queries, dataset.subgroups):
        with pytest.raises(sec.SecateursError, match=rf"a\.{ending}.* 3 has nothing in"):
            groups()


@pytest.mark.parametrize("ending", ["txt", "csv", "jsonl"])
def test_an_endless_line_is_refused(ending, bert):
    (file := Path(f"a.{ending}.gz")).write_bytes(gzip.compress(b"good film " * 10**6) * 20)
    with pytest.raises(sec.SecateursError, match=rf"{file}', line 1 has over [\d,]+ characters"):
        examples_of(bert, file)


@pytest.mark.parametrize("side", ["right", "left"])
def test_only_the_part_of_a_long_text_that_the_model_reads_is_tokenized(side, monkeypatch):
    model = text_model(Path("bert"))
    transformers.AutoTokenizer.from_pretrained("bert", truncation_side=side).save_pretrained("bert")
    Path("short.txt").write_text("very " + "good film " * 30 + "bad")
    Path("long.txt").write_text("very " + "good film " * 300_000 + "bad")
    tokenize, lengths = transformers.PreTrainedTokenizerBase.__call__, []

    def measuring(self, text, *args, **kwargs):
        lengths.append(len(str(text)))
        return tokenize(self, text, *args, **kwargs)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", measuring)
    short, long = (as_lists(examples_of(model, Path(x))) for x in ("short.txt", "long.txt"))
    assert long == short
    assert max(lengths) < 10_000


@pytest.mark.parametrize("size", [(1, 4_000_000), (4_000_000, 1)])
@pytest.mark.parametrize("make_model", [timm_model, vision_transformer])
def test_an_image_too_thin_to_resize_is_named(make_model, size):
    Path("photos").mkdir()
    Image.new("L", size).save("photos/thin.png")
    with pytest.raises(sec.SecateursError, match=r"thin\.png' is .*4,000,000.* pixels"):
        examples_of(make_model(Path("model")), Path("photos"))
