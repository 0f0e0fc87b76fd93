"""A report as plain text, for a terminal."""

import re

from secateurs._report import sections, sentences
from secateurs._report.checks import check_sections
from secateurs._report.figures import Figures
from secateurs._report.sections import Section
from secateurs._report.tables import table

_MOST_ROWS, _MOST_ANSWERS = 12, 3
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # in a user's names, they would steer the terminal


def summary(figures: Figures) -> str:
    if figures.verdict and sentences.has_limit(figures):
        lead = [f"{figures.verdict.upper()}: {sentences.verdict(figures)}"]
    else:
        lead = sentences.outcome(figures)
    further = [*sections.subgroups(figures), *check_sections(figures), sections.frontier(figures)]
    parts = [
        plain_lines([*lead, *sentences.harm(figures)]),
        _table(sections.headline(figures)),
        plain_lines(sentences.facts(figures)),
        *map(_table, further),
        *_answers(sections.answers(figures)),
    ]
    return "\n\n".join(filter(None, parts))


def plain_lines(lines: list[str]) -> str:
    return "\n".join(_CONTROLS.sub(" ", line) for line in lines)


def _answers(section: Section) -> list[str]:
    """Texts are too long to stand side by side in a terminal."""
    return [
        plain_lines(
            [f"{title:>8}: {text}" for title, text in zip(section.header, row.cells, strict=True)]
        )
        for row in section.rows[:_MOST_ANSWERS]
    ]


def _table(section: Section) -> str:
    if not section.rows:
        return ""
    shown = [
        row
        for n, row in enumerate(section.rows)
        if n < _MOST_ROWS or row.mark == "chosen" or not section.title
    ]
    rows = [(f"{r.cells[0]} ({r.mark})" if r.mark else r.cells[0], *r.cells[1:]) for r in shown]
    header, *cells = ([_CONTROLS.sub(" ", cell) for cell in row] for row in (section.header, *rows))
    lines = [plain_lines([f"{section.title}. {section.about}"])] if section.title else []
    lines.append(table(header, cells, numeric=range(1, len(header))))
    if hidden := len(section.rows) - len(shown):
        lines.append(f"and {hidden:,} more, in the saved report")
    return "\n".join(lines)
