"""What stays the same through a training, and the one interface of recipes and schedules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn

from secateurs._data.batches import Batch
from secateurs._data.calls import Call, as_call, checked_outputs
from secateurs._data.models import own_copy
from secateurs._errors import SecateursError, summarise
from secateurs._evaluate.pairing import Pairing
from secateurs._evaluate.tasks import Task, infer_task
from secateurs._graph.surgery.plan import Plan
from secateurs._train.features import Matches, find_matches
from secateurs._train.feed import Feed
from secateurs._train.objective import Scores
from secateurs._train.process_group import ProcessGroup

Augment = Callable[..., object]

_WARM_UP = 0.05


def pace(done: float) -> float:
    """The learning rate as a share of its peak: a warm-up, and half a cosine."""
    return min(1, done / _WARM_UP) * (1 + math.cos(math.pi * done)) / 2


@dataclass(frozen=True)
class TrainConfig:
    """What the user has asked for."""

    feed: Feed
    steps: int
    augment: Augment | None
    recipes: Sequence["RecipeSpec"]
    seed: int
    processes: ProcessGroup
    first_step: int = 0  # how many were taken before these


@dataclass(frozen=True)
class TrainState:
    student: nn.Module
    teacher: nn.Module
    average: nn.Module  # of the student's weights so far
    task: Task
    matches: Matches
    config: TrainConfig

    def passed_mark(self, done: float, marks: int) -> float:
        """The last of so many even marks that this step reaches, as a share. 0 if there is none."""
        step = int(done * self.config.steps)
        before, after = (n * marks // self.config.steps for n in (step, step + 1))
        return after / marks if after > before else 0

    def varied(self, call: Call) -> Call:
        if (augment := self.config.augment) is None:
            return call
        try:
            inputs = augment(*(call := call.fresh()).args, **call.kwargs)
        except Exception as error:
            raise SecateursError(
                f"augment= failed with {summarise(error)}\nIt is called with the model's "
                f"arguments, {call.describe()}, and returns them in the same form."
            ) from error
        return as_call(inputs, self.student, call.forward)


@dataclass(frozen=True)
class Step:
    batch: Batch  # before it was augmented
    call: Call
    outputs: list[Tensor]  # the student's
    scores: Scores | None
    features: dict[str, Tensor]  # the student's
    done: float  # the share of the steps


class Recipe(nn.Module):
    """A change to plain distillation. Its parameters train, and its buffers are checkpointed."""

    taps: Sequence[str] = ()  # the student's modules whose outputs it needs

    def __init__(self, state: TrainState) -> None:
        super().__init__()
        self.state = state

    def weights(self, done: float) -> dict[str, Tensor]:
        """To stand in for the student's own during this step."""
        return {}

    def targets(self, scores: Scores) -> Tensor | None:
        """Chances to learn by cross-entropy, in place of the usual loss on the outputs."""
        return None

    def penalty(self, step: Step) -> Tensor | float:
        return 0

    def before_update(self, done: float) -> None:
        """The gradients are there, and are the same in every process."""

    def after_update(self, done: float) -> None:
        """The weights have moved."""

    def finish(self) -> np.ndarray | None:
        """Called after the last step. A pruning schedule returns its score for every unit."""
        return None


@dataclass(frozen=True)
class RecipeSpec:
    """How to construct a recipe. It is plain data, which other processes can be sent."""

    name: str
    kind: Callable[..., Recipe]
    options: dict[str, Any] = field(default_factory=dict)
    arguments: tuple[Any, ...] = ()

    def construct(self, state: TrainState) -> Recipe:
        try:
            return self.kind(state, *self.arguments, **self.options)
        except SecateursError as reason:
            raise SecateursError(f"'{self.name}' cannot be used here: {reason}.") from reason


def prepare(
    student: nn.Module, teacher: nn.Module, plan: Plan | None, config: TrainConfig
) -> TrainState:
    """The student will be trained in place."""
    first = [*islice(config.feed.held_out, 8)]
    theirs, own = (partial(checked_outputs, model=each) for each in (teacher, student))
    shapes = [[list(each.shape) for each in side(first[0].call)] for side in (theirs, own)]
    if shapes[0][0] != shapes[1][0]:
        raise SecateursError(
            f"The teacher's outputs have the shapes {shapes[0]} and the student's {shapes[1]}. "
            "Say with forward= which of them correspond."
        )
    task = infer_task([*map(Pairing(theirs, own), first)], theirs, None, None)
    matches = find_matches(student, teacher, plan, first[0].call)
    state = TrainState(student, teacher, own_copy(student), task, matches, config)
    checked_outputs(state.varied(first[0].call), teacher)
    return state
