"""What every command shares: results on stdout, all else on stderr, and the exit codes."""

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
    text: str
    figures: Any = None  # for --json
    code: Exit = Exit.OK
    error: str | None = None


def run_and_exit(work: Callable[[], CommandOutput], as_json: bool = False) -> None:
    in_main_thread = threading.current_thread() is threading.main_thread()
    # A scheduler's SIGTERM then cleans up as Ctrl-C does.
    before = in_main_thread and signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_error(f"Warning: {message}")
            outcome = work()
    except (SecateursError, OSError) as error:
        outcome = CommandOutput("", code=Exit.ERROR, error=str(error))
    except KeyboardInterrupt:
        outcome = CommandOutput("", code=Exit.STOPPED, error="Stopped before the end.")
    finally:
        if in_main_thread:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
    if outcome.text:
        typer.echo(json.dumps(outcome.figures, indent=2) if as_json else outcome.text)
    if outcome.error:
        _print_error(f"Error: {outcome.error}")
    raise typer.Exit(int(outcome.code))


def _print_error(message: str) -> None:
    typer.echo(message, err=True)
