"""Following a section of docs/deployment.md."""

import re

from benchmarks.store import ROOT

# What is timed belongs in a benchmark, so in a quick run the budget is counted.
COUNTED = {r"speedup=[\d.]+": "params=0.6", r"--speedup \S+": "--params 0.6"}


def blocks(title: str, stand_ins: dict[str, str]) -> list[str]:
    page = (ROOT / "docs/deployment.md").read_text()
    section = page.split(f"## {title}\n")[1].split("\n## ")[0]
    for pattern, stand_in in stand_ins.items():
        section = re.sub(pattern, stand_in, section)
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def follow(title: str, stand_ins: dict[str, str], **given) -> dict:
    """Returns the names that the recipe leaves."""
    for code in blocks(title, stand_ins):
        exec(code, given)
    return given


def costs(report: dict) -> dict:
    share = report["candidate"]["params"] / report["original"]["params"]
    return {"speedup": report["speedup"], "params": share}
