"""Measure the rows that have no result yet, and rebuild the tables in the docs from all results.

Each row runs in a process of its own, and writes one JSON file in benchmarks/results.
"""

import argparse
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from types import ModuleType

from benchmarks import machine, tables
from benchmarks.store import load_rows, save_row


def main(command: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(tables.TABLES)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--only", metavar="REGEX", help="measure the matching rows again")
    mode.add_argument("--tables", action="store_true", help="only rebuild the tables and picture")
    arguments = parser.parse_args(command)
    suites = arguments.suites or list(tables.TABLES)
    if unknown := [name for name in suites if name not in tables.TABLES]:
        parser.error(f"there is no suite {', '.join(unknown)}")
    try:
        rows = [] if arguments.tables else _select(suites, arguments.only)
    except re.error as error:
        parser.error(f"--only takes a regular expression ({error})")
    if arguments.only is not None and not rows:
        parser.error(f"no row that can be measured here matches {arguments.only!r}")

    for suite, name in rows:
        origin = {"commit": machine.commit(), "machine": machine.describe()}
        figures = _measure(import_module(f"benchmarks.{suite}"), name)
        save_row(suite, name, figures, origin)
        print(f"{suite}, {name}: {json.dumps(figures)}", flush=True)
        _publish(suites)  # at once, so that an interrupted run leaves the docs true
    if not rows:
        _publish(suites)


def _select(suites: list[str], only: str | None) -> list[tuple[str, str]]:
    """Return the rows that match `only`, or without it those that have no result."""
    selected = []
    for suite in suites:
        measured = load_rows(suite)
        for name in import_module(f"benchmarks.{suite}").names():
            if name not in measured if only is None else re.search(only, name):
                selected.append((suite, name))
    return selected


def _measure(suite: ModuleType, name: str) -> dict:
    # A server process imports torch once, and each row is a fork of it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([suite.__name__, "secateurs._api.shrink"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(suite.run, name).result()


def _publish(suites: list[str]) -> None:
    for page, text in tables.pages().items():
        page.write_text(text, encoding="utf-8")
    if {"budgets", "peers", "stock", "frontier"} & set(suites):
        import_module("benchmarks.picture").draw()


if __name__ == "__main__":
    main()
