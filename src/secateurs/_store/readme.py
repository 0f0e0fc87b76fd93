"""A result's README.md, whose lines are run before it is written."""

from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from secateurs._data.isolation import silenced
from secateurs._errors import summarise
from secateurs._runtimes.saving import Usage

README = "README.md"


def write_readme(folder: Path, heading: Sequence[str], usage: Sequence[Usage]) -> list[str]:
    """Leave out the sections whose code fails, and return a warning for each."""
    parts, problems = [*heading], []
    for each in usage:
        try:
            _try_out(each, folder)
        except Exception as error:  # Another library may fail in any way.
            libraries = " and ".join(each.packages)
            problems.append(f"The result does not run with {libraries} ({summarise(error)}).")
        else:
            parts += _section(each)
    (folder / README).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return problems


def _section(usage: Usage) -> list[str]:
    install = f"After `pip install {' '.join(usage.packages)}`. " * bool(usage.packages)
    start = 'folder = "."  # where these files are\n\n' * (usage.language == "python")
    code = [f"```{usage.language}\n{start}{usage.code}\n```"] * bool(usage.code)
    return [install + usage.words, *code]


def _try_out(usage: Usage, folder: Path) -> None:
    if all(any(distributions(name=each)) for each in usage.packages):
        for example in usage.examples:
            with silenced():
                exec(usage.code, {"folder": str(folder), **example})
