"""The command line. It imports torch only once a command runs."""

from pathlib import Path
from typing import Annotated

import typer

from secateurs._errors import SecateursError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Shrink a trained PyTorch network to a measured budget."""


@app.command()
def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder to save the result in.")
    ] = Path("secateurs-demo"),
) -> None:
    """Train a small CNN on scikit-learn's digits, make it twice as fast, and save it."""
    from secateurs._cli.digits import run_demo

    try:
        run_demo(output)
    except SecateursError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
