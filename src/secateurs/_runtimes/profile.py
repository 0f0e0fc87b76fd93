"""What `on_device.py` has measured on another machine."""

import json
import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from secateurs._errors import SecateursError, summarise

VERSION = 1
FLOAT = "float"


@dataclass(frozen=True)
class Profile:
    model: str  # a digest of its layers' shapes
    shapes: list[list[int]]  # of the timed inputs
    machine: str
    threads: int | None
    products_overflow: bool
    latency_ms: float  # of the original
    speedups: dict[str, float]  # of the uncut model, by precision
    layers: dict[str, float]  # milliseconds, by `Kernel.name`


def read_profile(path: str | PathLike[str]) -> Profile:
    try:
        found = json.loads(Path(path).read_bytes())
        if found["version"] != VERSION:
            raise SecateursError(f"The profile '{path}' needs a later release of secateurs.")
        return Profile(
            str(found["model"]),
            [[int(length) for length in shape] for shape in found["shapes"]],
            str(found["machine"]),
            found["threads"] and int(found["threads"]),
            bool(found["products_overflow"]),
            _positive(found["models"][FLOAT]["latency_ms"]),
            {kind: _positive(each["speedup"]) for kind, each in found["models"].items()},
            {name: _positive(ms) for name, ms in found["layers"].items()},
        )
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise SecateursError(
            f"'{path}' is not a profile ({summarise(error)}). Write a folder with `secateurs "
            "probe`, run its script on the other machine, and pass the profile.json that it leaves."
        ) from error


def _positive(number: float) -> float:
    if not 0 < number < math.inf:
        raise ValueError(f"{number} is not a time")
    return float(number)
