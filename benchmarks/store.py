"""The committed JSON file of each row, and the ignored cache of large files that rows share."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
CACHE = ROOT / "benchmarks/cache"


def save_row(suite: str, name: str, figures: dict, origin: dict) -> None:
    """Write a row's figures, with the commit and the machine that `origin` names."""
    text = json.dumps({"name": name, **origin, "figures": figures}, indent=2)
    _path(RESULTS, suite, name, ".json").write_text(f"{text}\n")


def load_rows(suite: str) -> dict[str, dict]:
    """Return the figures of the suite's measured rows by name, each with its kind of CPU."""
    rows = [json.loads(file.read_text()) for file in sorted((RESULTS / suite).glob("*.json"))]
    return {row["name"]: row["figures"] | {"cpu": _kind(row["machine"])} for row in rows}


def _kind(machine: dict) -> str:
    family = re.search(r"Xeon|EPYC", name := machine.get("cpu", ""))
    lacks_vnni = "VNNI" not in machine.get("features", "VNNI")
    return (family[0] if family else name) + " without VNNI" * lacks_vnni


def cache_file(group: str, name: str, suffix: str = "") -> Path:
    return _path(CACHE, group, name, suffix)


def _path(root: Path, folder: str, name: str, suffix: str) -> Path:
    (root / folder).mkdir(parents=True, exist_ok=True)
    return root / folder / (re.sub(r"[ ,/]+", "_", name) + suffix)
