"""The settings and models of a training, and the interface of recipes and schedules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from secateurs._audit.outputs.pairing import Pairing
from secateurs._audit.outputs.tasks import Task, infer_task
from secateurs._data.augmentation import varied
from secateurs._data.batches import Batch
from secateurs._data.calls import Call, as_call, checked_outputs
from secateurs._data.models import own_copy
from secateurs._errors import SecateursError, summarise
from secateurs._graph.surgery.plan import Plan
from secateurs._process_group import ProcessGroup
from secateurs._train.data import TrainData
from secateurs._train.features import FeatureMatches, find_matches
from secateurs._train.objective import TrainingLogits

Augment = Callable[..., object] | Literal["auto"]

_WARM_UP = 0.05


def lr_factor(done: float) -> float:
    """Return the learning rate as a share of its peak: a linear warm-up and a cosine decay."""
    return min(1, done / _WARM_UP) * (1 + math.cos(math.pi * done)) / 2


@dataclass(frozen=True)
class TrainConfig:
    """The data and the options of a training."""

    data: TrainData
    steps: int
    augment: Augment | None
    recipes: Sequence["RecipeSpec"]
    seed: int
    processes: ProcessGroup
    first_step: int = 0  # the number of steps that earlier phases have taken


@dataclass(frozen=True)
class TrainState:
    """The models of a running training, and what has been inferred about them."""

    student: nn.Module
    teacher: nn.Module
    average: nn.Module  # a running average of the student's weights
    task: Task
    matches: FeatureMatches
    config: TrainConfig

    def milestone(self, done: float, count: int) -> float:
        """Return the progress at the last of `count` even milestones that this step hits, or 0."""
        step = int(done * self.config.steps)
        before, after = (n * count // self.config.steps for n in (step, step + 1))
        return after / count if after > before else 0

    def augmented(self, call: Call) -> Call:
        """Return the call with the augmentation applied to its arguments."""
        if (augment := self.config.augment) is None:
            return call
        if isinstance(augment, str):
            return varied(call)
        try:
            inputs = augment(*(call := call.fresh()).args, **call.kwargs)
        except Exception as error:
            raise SecateursError(
                f"augment= failed with {summarise(error)}\nIt is called with the model's "
                f"arguments, {call.describe()}, and returns them in the same form."
            ) from error
        return as_call(inputs, self.student, call.forward)


@dataclass(frozen=True)
class StepContext:
    """What a recipe can read of the current step."""

    batch: Batch  # before it was augmented
    call: Call
    outputs: list[Tensor]  # the student's
    logits: TrainingLogits | None
    features: dict[str, Tensor]  # the student's
    done: float  # the share of the steps that has been taken


class Recipe(nn.Module):
    """A change to plain distillation. Its parameters train, and its buffers are checkpointed.

    The hooks' argument `done` is the share of the steps that has been taken.
    """

    captured: Sequence[str] = ()  # the student's modules whose outputs it needs

    def __init__(self, state: TrainState) -> None:
        super().__init__()
        self.state = state

    def weights(self, done: float) -> dict[str, Tensor]:
        """Return tensors to use in place of the student's parameters during this step."""
        return {}

    def targets(self, logits: TrainingLogits) -> Tensor | None:
        """Return probabilities to learn by cross-entropy, in place of the usual output loss."""
        return None

    def penalty(self, step: StepContext) -> Tensor | float:
        """Return a term to add to the loss."""
        return 0

    def before_update(self, done: float) -> None:
        """Run before the optimizer's step, once the gradients are averaged over the processes."""

    def after_update(self, done: float) -> None:
        """Run after the optimizer's step."""

    def finish(self) -> np.ndarray | None:
        """Run after the last step. A pruning schedule returns its score for every unit."""
        return None


@dataclass(frozen=True)
class RecipeSpec:
    """A recipe's class and arguments, in a form that can be sent to other processes."""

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
    """Check that the models correspond, and build the state. The student is not copied."""
    first = [*islice(config.data.held_out, 8)]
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
    checked_outputs(state.augmented(first[0].call), teacher)
    return state
