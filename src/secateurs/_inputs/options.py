"""The options that say how to read models and data."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ReadOptions:
    """The command line's options for reading models and data, as the user typed them."""

    weights: Path | None = None
    input_column: list[str] | None = None
    label_column: str | None = None
    subgroup_column: str | None = None
    query_column: str | None = None
    annotations: Path | None = None
    metric: str | None = None  # some metrics imply a kind of data
    no_labels: bool = False
    classes: str | None = None
    image_size: str | None = None
    mean: str | None = None
    std: str | None = None
    pixel_max: float | None = None
    max_length: int | None = None
    tokenizer: str | None = None
    prompt: list[str] | None = None
    generates: bool = False  # whether the model is to generate with a KV cache
