"""A result's README.md, with the lines that run it."""

from collections.abc import Sequence
from pathlib import Path

from secateurs._runtimes.saving import Usage

README = "README.md"

_TORCH = """import secateurs

model = secateurs.load(".", original)"""


def write_readme(folder: Path, usage: Sequence[Usage]) -> None:
    in_torch = "For PyTorch, in float, with the model that was shrunk as `original`:", _TORCH
    parts = [
        "# A model shrunk by secateurs",
        "`report.html` says what it saves and what it loses. Run these lines in this folder.",
    ]
    for words, code in (*usage, in_torch):
        parts += [words, f"```python\n{code}\n```"] if code else [words]
    (folder / README).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
