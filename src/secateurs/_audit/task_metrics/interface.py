"""What every task metric takes and returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from secateurs._audit.metrics.paired import Paired
from secateurs._data.batches import Batch
from secateurs._data.calls import Predictor

_LONGEST = 512  # tokens


class Window(NamedTuple):
    """A question, with as much of its context as the model can read at once."""

    question: str
    text: str
    answers: list[str] | None  # None without labels, and empty if the context holds no answer


@dataclass(frozen=True, eq=False)
class TaskContext:
    """What a metric needs to know besides the outputs and the labels."""

    queries: np.ndarray | None = None  # each example's query, as a number
    tokenizer: Any = None
    class_names: Sequence[str] = ()
    config: Any = None  # of a Hugging Face model
    windows: Sequence[Window] = ()  # the examples, for a model that answers questions

    @property
    def longest(self) -> int:
        """The most tokens that a text may have."""
        positions = getattr(self.config, "max_position_embeddings", None) or _LONGEST
        return int(min(_LONGEST, positions, self.tokenizer.model_max_length))


@dataclass(frozen=True)
class BatchOutputs:
    """Both models' outputs for one batch, on the CPU and by name."""

    batch: Batch
    original: dict[str, Tensor]
    candidate: dict[str, Tensor]
    models: tuple[Predictor, Predictor]  # for a metric that must generate

    def main(self) -> tuple[Tensor, Tensor]:
        """Each model's logits, or its first output if none has that name."""
        old, new = (
            side.get("logits", next(iter(side.values())))
            for side in (self.original, self.candidate)
        )
        return old, new


@dataclass(frozen=True)
class Prediction:
    """One example's label and both models' answers, in the form that its metric scores."""

    label: Any  # None without labels
    original: Any
    candidate: Any
    index: int = 0  # the example's place in the user's data


@dataclass(frozen=True)
class TaskScore:
    """A metric's value for both models, with the interval of the drop."""

    paired: Paired
    notes: tuple[str, ...] = ()
    at_chance: bool = False  # the original fits the labels no better than guessing does
    unseen_harm: str | None = None  # damage to the candidate that the metric cannot show
    others: Mapping[str, Paired] = field(default_factory=dict)  # metrics to show beside it


@dataclass(frozen=True)
class MetricDefinition:
    """A task's own metric. `read` reduces a batch, and `score` compares all that was read."""

    name: str
    task: str
    unit: str  # what the interval treats as independent, in the plural
    read: Callable[[BatchOutputs, TaskContext], list[Prediction]]
    score: Callable[[list[Prediction], TaskContext], TaskScore]
    library: str | None = None  # that must be installed
    # Raises if the context lacks something, so that a job is refused before the long work.
    require: Callable[[TaskContext], None] = lambda context: None
    # Whether the default figures, such as accuracy by class, can read the same labels.
    shares_labels: bool = False
