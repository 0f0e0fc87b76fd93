"""One stretch of training, from the models as they are given to the student as it is left."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from secateurs._allocate.goal import Goal
from secateurs._data.isolation import isolated
from secateurs._data.models import named_tensors, throwaway
from secateurs._errors import SecateursError
from secateurs._progress import Progress
from secateurs._scores.units import Units
from secateurs._store.fingerprint import fingerprint
from secateurs._structure.plan import Plan
from secateurs._train.keeper import restore, snapshot
from secateurs._train.lesson import Course, Lesson, Recipe, prepare
from secateurs._train.loop import Outcome, train
from secateurs._train.losses import quickest_form
from secateurs._train.recipes import RECIPES
from secateurs._train.schedules import SCHEDULES

Made = TypeVar("Made", bound=Recipe)


@dataclass(frozen=True)
class Stretch:
    """Which of a course's steps to take, and how. Plain data, which other processes can be sent."""

    steps: range
    plan: Plan | None = None  # the student's
    protected: Collection[str] = ()
    schedule: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    ground: tuple[Units, Goal] | None = None  # for the schedule


def teach(
    student: nn.Module,
    teacher: nn.Module,
    course: Course,
    stretch: Stretch,
    progress: Progress,
    folder: Path | None,
) -> tuple[Outcome, np.ndarray | None]:
    """In place. With a schedule, also returns its score for every unit."""
    if course.team.size > 1:
        restore(student, course.team.told(snapshot(student)))
    with isolated(course.seed), _trainable(student, stretch.protected):
        lesson, recipes = _lesson(student, teacher, course, stretch)
        file = folder and folder / f"secateurs-{fingerprint(_job(lesson, stretch))}-training.stage"
        if stretch.ground is None:
            outcome, scores = train(lesson, recipes, progress, file, keeps_best=True), None
        else:
            made = SCHEDULES[stretch.schedule]
            schedule = _made(stretch.schedule, made, lesson, *stretch.ground, **stretch.options)
            outcome = train(lesson, [schedule, *recipes], progress, file, keeps_best=False)
            scores = schedule.finish()
    if outcome.steps < len(stretch.steps):
        warnings.warn(
            f"Training stopped at step {stretch.steps[outcome.steps] + 1:,}, where the loss was "
            "not a number, and kept the best weights from before. Look for NaN or infinite values "
            "in the data and in what augment= returns.",
            stacklevel=3,
        )
    return outcome, scores


def require_trainable(model: nn.Module, course: Course, protected: Collection[str]) -> None:
    """What would fail in training fails here, before any long work."""
    with isolated(course.seed), _trainable(student := throwaway(model), protected):
        lesson, _ = _lesson(student, model, course, Stretch(range(course.steps)))
        quickest_form(lesson, lesson.course.feed.held_out[0])


def _lesson(
    student: nn.Module, teacher: nn.Module, course: Course, stretch: Stretch
) -> tuple[Lesson, list[Recipe]]:
    course = replace(course, steps=len(stretch.steps), first_step=stretch.steps.start)
    if any(map(_is_half, teacher.parameters())):
        teacher, course = throwaway(teacher).float(), replace(course, feed=course.feed.in_float())
    lesson = prepare(student, throwaway(teacher), stretch.plan, course)
    named = course.recipes.items()
    return lesson, [_made(name, RECIPES[name], lesson, **options) for name, options in named]


def _made(name: str, kind: Callable[..., Made], *arguments: Any, **options: Any) -> Made:
    try:
        return kind(*arguments, **options)
    except SecateursError as reason:
        raise SecateursError(f"'{name}' cannot be used here: {reason}.") from reason


@contextmanager
def _trainable(model: nn.Module, protected: Collection[str]) -> Iterator[None]:
    """In full precision. What the user has frozen stays so, unless that is everything."""
    tensors = named_tensors(model)
    before = {name: (each.dtype, each.requires_grad) for name, each in tensors.items()}
    is_all_frozen = not any(each.requires_grad for each in model.parameters())
    for each in filter(_is_half, tensors.values()):
        each.data = each.data.float()
    for name, each in model.named_parameters():
        trains = each.requires_grad or (is_all_frozen and each.is_floating_point())
        each.requires_grad_(trains and name not in protected)
    if not any(each.requires_grad for each in model.parameters()):
        raise SecateursError("The student has no parameters to train.")
    yield
    for name, (dtype, requires_grad) in before.items():
        tensors[name].data = tensors[name].data.to(dtype)
        tensors[name].requires_grad_(requires_grad)


def _is_half(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _job(lesson: Lesson, stretch: Stretch) -> Iterator[Any]:
    """All that decides the course of the training."""
    course, feed = lesson.course, lesson.course.feed
    yield version("secateurs"), torch.__version__
    yield lesson.student, lesson.teacher, course.recipes, course.augment
    yield stretch.steps, sorted(stretch.protected), stretch.schedule, stretch.options
    yield course.seed, course.team.size, stretch.ground and stretch.ground[1].suggested
    yield [each.requires_grad for each in lesson.student.parameters()]
    yield from feed.held_out
    with isolated(course.seed):
        yield from map(feed.batch, range(min(feed.length, stretch.steps.stop * course.team.size)))
        # An edit to the models' code or to the augmentation's shows in nothing else.
        call = lesson.varied(feed.held_out[0].call)
        yield call.outputs(lesson.student), call.outputs(lesson.teacher)
