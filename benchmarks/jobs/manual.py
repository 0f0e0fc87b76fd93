"""Running the code of a section of docs/deployment.md."""

import re

from benchmarks.store import ROOT

# Tests must not depend on the clock, so a quick run has parameter budgets in place of timed ones.
COUNTED = {r"speedup=[\d.]+": "params=0.6", r"--speedup \S+": "--params 0.6"}


def blocks(title: str, replacements: dict[str, str]) -> list[str]:
    """Return the section's code blocks, after replacing each regular expression in them."""
    page = (ROOT / "docs/deployment.md").read_text()
    section = page.split(f"## {title}\n")[1].split("\n## ")[0]
    for pattern, replacement in replacements.items():
        section = re.sub(pattern, replacement, section)
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def run_section(title: str, replacements: dict[str, str], **given) -> dict:
    """Run the section's code with the given variables, and return all its variables."""
    for code in blocks(title, replacements):
        exec(code, given)
    return given


def costs(report: dict) -> dict:
    share = report["candidate"]["params"] / report["original"]["params"]
    return {"speedup": report["speedup"], "params": share}
