"""Running a command: its result goes to stdout, all else to stderr, and it sets an exit code."""

import json
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import typer

from secateurs._errors import SecateursError


class Exit(IntEnum):
    OK = 0
    ERROR = 1
    USAGE = 2
    AUDIT_FAILED = 3
    AUDIT_UNDECIDED = 4
    BUDGET_UNREACHABLE = 5
    STOPPED = 130


@dataclass(frozen=True)
class CommandOutput:
    """What a command prints, and its exit code."""

    text: str
    figures: Any = None  # printed in place of the text with --json
    code: Exit = Exit.OK
    error: str | None = None


def run_and_exit(command: Callable[[], CommandOutput], as_json: bool = False) -> None:
    """Run a command and print its output. An error that the user caused has no traceback."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    # A scheduler's SIGTERM then cleans up as Ctrl-C does.
    previous = in_main_thread and signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_error(f"Warning: {message}")
            output = command()
    except (SecateursError, OSError) as error:
        output = CommandOutput("", code=Exit.ERROR, error=str(error))
    except KeyboardInterrupt:
        output = CommandOutput("", code=Exit.STOPPED, error="Stopped before the end.")
    finally:
        if in_main_thread:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
    if output.text:
        typer.echo(json.dumps(output.figures, indent=2) if as_json else output.text)
    if output.error:
        _print_error(f"Error: {output.error}")
    raise typer.Exit(int(output.code))


def _print_error(message: str) -> None:
    typer.echo(message, err=True)
