"""A report as one HTML page, with no script and no other file."""

import html
from functools import cache

import jinja2

from secateurs._evaluate.render import sections, words
from secateurs._evaluate.render.checks import check_sections
from secateurs._evaluate.render.words import Figures


def page(figures: Figures) -> str:
    points = [point for point in figures.get("frontier", ()) if {"speedup", "drop"} <= point.keys()]
    return _template().render(
        figures=figures,
        words=words,
        sections=sections,
        checks=list(check_sections(figures)),
        points=points,
    )


def framed(figures: Figures) -> str:
    """For a notebook, whose own styles must not mix with the page's."""
    style = "width:100%;height:42rem;border:0"
    content = html.escape(page(figures))
    return f'<iframe sandbox title="Report" style="{style}" srcdoc="{content}"></iframe>'


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("secateurs._evaluate.render")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html")
