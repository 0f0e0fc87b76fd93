"""The manual's examples, in order, with tiny models in place of those from the hubs."""

import re
import sys
from pathlib import Path

import pytest
from machines import Machine
from users import photos, reviews, run, text_model, timm_model

DOCS = Path(__file__).parents[1] / "docs"


def follow(page, replacements):
    """Returns what the commands printed. A block that begins with a file's name is that file."""
    printed = []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        for pattern, replacement in replacements.items():
            code = re.sub(pattern, replacement, code)
        if language == "sh":
            for command in code.replace("\\\n", "").splitlines():
                outcome = run(command.removeprefix("secateurs "))
                assert outcome.exit_code == 0, outcome.output
                printed.append(outcome.stdout)
        elif name := re.match(r"# (\w+\.py)", code):
            Path(name[1]).write_text(code)
        else:
            exec(code, {})
    return printed


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, quick_timing):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_the_tutorial(monkeypatch):
    monkeypatch.delitem(sys.modules, "nets")
    assert len(follow("tutorial.md", {})) == 4
    assert Path("small/model.onnx").stat().st_size <= 0.4e6


def test_the_page_on_training(capsys):
    follow("training.md", {"steps=200": "steps=5"})
    assert capsys.readouterr().err.count("Training") == 2


def test_the_page_on_explore(monkeypatch):
    monkeypatch.setattr("secateurs._api.exploring._MOST_RESULTS", 1)
    Machine(monkeypatch)
    photos(Path("photos"), each=8)
    (printed,) = follow("explore.md", {r"timm:\S+": timm_model(Path("resnet"))})
    assert "Drop (95% interval)" in printed
    assert Path("small/model.onnx").stat().st_size <= 0.5e6
    assert len([*Path("frontier").glob("*/model.onnx")]) == 1


@pytest.mark.slow
def test_the_recipes(capsys):
    photos(Path("photos"), each=8)
    reviews(Path("reviews.csv"))
    # What is timed belongs in a benchmark, so here the budgets are counted.
    replacements = {
        r"timm:\S+": timm_model(Path("resnet")),
        r"hf:\S+": text_model(Path("bert")),
        r"--(speedup|max-drop) \S+": "--params 0.7",
    }
    printed = follow("recipes.md", replacements)
    assert "float32[1, 3, 32, 32]" in printed[-1]
    assert re.search(r"\['(NEGA|POSI)TIVE', '(NEGA|POSI)TIVE'\]", capsys.readouterr().out)
    # The saved tokenizer and classes serve the folder alone.
    assert "ccuracy" in run("audit sentiment sentiment --data reviews.csv").stdout
