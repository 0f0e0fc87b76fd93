"""Tables as plain text."""

import io
from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[int]) -> str:
    layout = Table(box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for column, title in enumerate(header):
        layout.add_column(title, justify="right" if column in numeric else "left")
    for row in rows:
        layout.add_row(*row)
    text = io.StringIO()
    # So wide that nothing wraps: a name or a path must stay whole to be searched for.
    Console(
        file=text, width=10_000, color_system=None, markup=False, emoji=False, force_jupyter=False
    ).print(layout)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def count(number: float) -> str:
    for size, suffix in ((1e9, " G"), (1e6, " M"), (1e3, " k")):
        if number >= size:
            return f"{number / size:.2f}{suffix}"
    return f"{number:.0f}"
