"""Run what has not been run yet, and rewrite the tables in the docs from the rows so far.

Every row runs in a process of its own, and leaves a JSON file in benchmarks/results.
"""

import argparse
import importlib
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

from benchmarks.store import ROOT, result_file

PAGES = {
    "budgets": "benchmarks.md",
    "peers": "benchmarks.md",
    "quantization": "benchmarks.md",
    "training": "benchmarks.md",
    "published": "benchmarks.md",
    "recipes": "benchmarks.md",
    "audits": "benchmarks.md",
    "jobs": "deployment.md",
    "growth": "benchmarks.md",
    "inspection": "benchmarks.md",
    "families": "timm.md",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(PAGES), help=", ".join(PAGES))
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - PAGES.keys():
        parser.error(f"there is no suite {', '.join(unknown)}")
    for name in arguments.suites:
        _run_suite(name, arguments.only)


def _run_suite(suite_name: str, only: str) -> None:
    suite = importlib.import_module(f"benchmarks.{suite_name}")
    files = {name: result_file(suite_name, name) for name in suite.names()}
    # A server process imports torch once, and each row is a fork of it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([suite.__name__, "secateurs._api.shrink"])
    for name, file in files.items():
        if re.search(only, name) and not file.exists():
            with ProcessPoolExecutor(1, context) as process:
                file.write_text(text := json.dumps(process.submit(suite.run, name).result()))
            print(name, text, flush=True)
    if rows := {
        name: json.loads(file.read_text()) for name, file in files.items() if file.exists()
    }:
        _publish(suite_name, suite.table(rows))
        if hasattr(suite, "draw"):
            suite.draw(rows)


def _publish(suite_name: str, table: list[list[str]]) -> None:
    header, *rows = table
    lines = [f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows)]
    page, mark = ROOT / "docs" / PAGES[suite_name], f"<!-- {suite_name} -->\n"
    before, _, after = page.read_text().split(mark)
    page.write_text(mark.join([before, "".join(["\n", *lines, "\n"]), after]))


if __name__ == "__main__":
    main()
