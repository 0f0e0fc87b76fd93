"""The options that say how to read models and data."""

from dataclasses import dataclass, fields
from pathlib import Path
from types import SimpleNamespace


@dataclass(frozen=True)
class ReadOptions:
    """How to read the models and the data."""

    weights: Path | None = None
    input_column: list[str] | None = None
    label_column: str | None = None
    subgroup_column: str | None = None
    no_labels: bool = False
    classes: str | None = None
    image_size: str | None = None
    mean: str | None = None
    std: str | None = None
    max_length: int | None = None

    @classmethod
    def among(cls, given: SimpleNamespace) -> "ReadOptions":
        names = {each.name for each in fields(cls)}
        return cls(**{name: value for name, value in vars(given).items() if name in names})
