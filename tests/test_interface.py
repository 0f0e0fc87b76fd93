"""The public names, the command line and the examples in the docs."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from machines import Machine
from typer.testing import CliRunner

import secateurs as sec
from secateurs._cli import app, digits

ROOT = Path(__file__).parents[1]


def test_importing_does_not_wait_for_torch():
    code = "import sys, secateurs, secateurs._cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", sec.__all__)
def test_every_public_name_and_option_is_documented(name):
    public = getattr(sec, name)
    assert public.__doc__
    assert any(name in page.read_text() for page in (ROOT / "docs").glob("*.md"))
    if inspect.isfunction(public):
        parameters = inspect.signature(public).parameters.values()
        assert all(f"{each.name}:" in public.__doc__ for each in parameters)
        options = [each for each in parameters if each.default is not each.empty]
        assert all(each.kind == each.KEYWORD_ONLY for each in options if each.name != "data")


def test_the_architecture_page_quotes_the_real_code():
    def lines_of(text):
        return "\n".join(line.strip() for line in text.splitlines())

    source = lines_of("".join(file.read_text() for file in (ROOT / "src").rglob("*.py")))
    quotes = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    assert len(quotes) >= 4
    assert [quote for quote in quotes if lines_of(quote) not in source] == []


def test_the_demo_prints_its_table_and_saves_a_folder(tmp_path, monkeypatch, quick_timing):
    monkeypatch.setattr(digits, "_EPOCHS", 2)
    Machine(monkeypatch)
    outcome = CliRunner().invoke(app, ["demo", "-o", str(tmp_path)])
    assert outcome.exit_code == 0
    assert all(each in outcome.stdout for each in ("Original", "Drop (95% interval)", "was met"))
    assert (tmp_path / "frontier.html").is_file()
    assert json.loads((tmp_path / "report.json").read_text())["candidate"]["accuracy"] > 0.9
    assert isinstance(sec.load(tmp_path, digits.DigitNet()), digits.DigitNet)


def test_the_demo_refuses_a_folder_with_other_files(tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    outcome = CliRunner().invoke(app, ["demo", "-o", str(tmp_path)])
    assert outcome.exit_code == 1
    assert "not a saved result" in outcome.stderr


def test_the_readme_example_runs(tmp_path, monkeypatch, quick_timing):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.sub(r"speedup=[\d.]+", "macs=0.5", code), names)
    assert type(names["small"]) is type(names["model"])
    assert (tmp_path / "small/model.onnx").is_file()
