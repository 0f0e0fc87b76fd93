"""The docs' tables follow from the committed rows, and measuring some rows keeps the others."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as command
from benchmarks import machine, rows, store, tables


def test_the_tables_in_the_docs_are_those_of_the_rows():
    for page, text in tables.pages().items():
        assert page.read_text(encoding="utf-8") == text, "Run: python -m benchmarks --tables"


def test_every_row_names_its_commit_and_machine_and_has_a_place_in_its_table():
    files = list(store.RESULTS.glob("*/*.json"))
    assert {file.parent.name for file in files} | {"gpu"} == tables.TABLES.keys()
    for file in files:
        row, suite = json.loads(file.read_text()), file.parent.name
        assert row["commit"] and row["machine"], file
        if suite not in (
            "families",
            "adapted_families",
            "published",
        ):  # whose tables show every file
            assert row["name"] in getattr(rows, suite.upper()), file


@pytest.fixture
def measured(tmp_path, monkeypatch):
    """Work on a copy of the rows and the docs. Returns the names of the rows that get measured."""
    monkeypatch.setattr(store, "RESULTS", shutil.copytree(store.RESULTS, tmp_path / "results"))
    monkeypatch.setattr(tables, "DOCS", shutil.copytree(tables.DOCS, tmp_path / "docs"))
    monkeypatch.setattr(machine, "commit", lambda: "1234abc")
    suite, names = SimpleNamespace(names=lambda: list(rows.LITERT)), []
    monkeypatch.setitem(sys.modules, "benchmarks.litert", suite)

    def measure(_, name):
        names.append(name)
        same = {"result": 0.5, "speedup": 2}
        return same | {"original": 0.6, "stock": same, "chose": "all", "seconds": 777}

    monkeypatch.setattr(command, "_measure", measure)
    return names


def test_only_the_matching_rows_are_measured_again(measured, capsys):
    page = tables.DOCS / "benchmarks.md"
    before = page.read_text(encoding="utf-8").splitlines()
    command.main(["litert", "--only", "^ResNet-18$"])
    after = page.read_text(encoding="utf-8").splitlines()
    changed = [new for old, new in zip(before, after, strict=True) if old != new]
    assert measured == ["ResNet-18"]
    cpu = store.load_rows("litert")["ResNet-18"]["cpu"]
    cells = "ResNet-18 | 60.00% | 50.00% at 2.00x | **50.00% at 2.00x** | all | 777 s"
    assert changed == [f"| {cells} | {cpu} |"]
    assert '"seconds": 777' in capsys.readouterr().out
    row = json.loads((store.RESULTS / "litert/ResNet-18.json").read_text())
    assert row["commit"] == "1234abc" and row["machine"]["cpu"] and "recovered" not in row


def test_a_missing_row_is_measured_unless_only_the_tables_are_wanted(measured):
    (store.RESULTS / "litert/ResNet-18.json").unlink()
    command.main(["litert", "--tables"])
    assert measured == []
    assert "| ResNet-18 | 78" not in (tables.DOCS / "benchmarks.md").read_text(encoding="utf-8")
    command.main(["litert"])
    assert measured == ["ResNet-18"]


@pytest.mark.parametrize(("only", "message"), [("none", "no row"), ("(", "regular expression")])
def test_a_pattern_that_selects_nothing_is_an_error(measured, capsys, only, message):
    with pytest.raises(SystemExit):
        command.main(["litert", "--only", only])
    assert message in capsys.readouterr().err
