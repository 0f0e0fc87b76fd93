"""A result's README.md, whose lines are run before it is written."""

import re
import textwrap
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from torch import nn

from secateurs._data.isolation import silenced
from secateurs._errors import summarise
from secateurs._report.report import Report, figures_of
from secateurs._report.sentences import outcome
from secateurs._runtimes.saving import Usage
from secateurs._runtimes.stored import ModelInFile
from secateurs._store.libraries import pretrained_part

README = "README.md"


def try_out(folder: Path, usage: Sequence[Usage]) -> tuple[list[Usage], list[str]]:
    """Return the sections whose code runs or cannot be tried here, and a warning for each other."""
    working, problems = [], []
    for each in usage:
        is_installed = all(any(distributions(name=name)) for name in each.packages)
        try:
            for example in each.examples if is_installed else ():
                with silenced():
                    exec(each.code, {"folder": str(folder), **example})
        except Exception as error:  # Another library may fail in any way.
            problems.append(
                f"The usual lines for {' and '.join(each.packages)} fail on this result "
                f"({summarise(error)}), so its README leaves them out."
            )
        else:
            working.append(each)
    return working, problems


def write_readme(folder: Path, model: nn.Module, report: Report, usage: Sequence[Usage]) -> None:
    parts = [
        f"# `{_name_of(model)}`, shrunk by secateurs",
        *outcome(figures_of(report))[:1],
        "## How to run it",
        *(part for each in usage for part in _section(each)),
        "## What it saves and what it loses",
        textwrap.indent(str(report), "    "),  # as code, so that users' names stay text
        "`report.html` has the whole report.",
    ]
    (folder / README).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _name_of(model: nn.Module) -> str:
    """A model from a local path is named without the folders above it."""
    name = getattr(pretrained_part(model), "name_or_path", "")
    if name and (Path(name).exists() or name.count("/") > 1):
        name = Path(name).resolve().name
    if isinstance(timm := getattr(model, "pretrained_cfg", None), dict):
        name = ".".join(filter(None, map(timm.get, ("architecture", "tag"))))
    if hasattr(model, "onnx_interface") or isinstance(model, ModelInFile):
        name = Path(str(model.file)).name
    return re.sub(r"[`\s]+", " ", name) or type(model).__name__


def _section(usage: Usage) -> list[str]:
    is_python = usage.language == "python"
    command = f"{'pip' if is_python else 'npm'} install {' '.join(usage.packages)}"
    words = f"This needs `{command}`. " * bool(usage.packages) + usage.words
    start = 'folder = "."  # where these files are\n\n' * is_python
    return [words, *[f"```{usage.language}\n{start}{usage.code}\n```"] * bool(usage.code)]
