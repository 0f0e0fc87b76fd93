"""A report as one HTML page, with no script and no other file."""

import html
from functools import cache

import jinja2

from secateurs._report import sections, sentences
from secateurs._report.checks import check_sections
from secateurs._report.figures import Figures
from secateurs._report.numbers import verdict_format


def page(figures: Figures) -> str:
    points = [point for point in figures.frontier or () if None not in (point.speedup, point.drop)]
    return template("report.html").render(
        figures=figures,
        sentences=sentences,
        metric=verdict_format(figures),
        sections=sections,
        checks=list(check_sections(figures)),
        points=points,
    )


def framed(figures: Figures) -> str:
    return in_frame(page(figures), "Report")


def in_frame(page: str, title: str) -> str:
    """Wrap a page in an iframe, so that a notebook's styles do not mix with its own."""
    style = "width:100%;height:42rem;border:0"
    return f'<iframe sandbox title="{title}" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


@cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("secateurs._report")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(name)
