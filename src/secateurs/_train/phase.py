"""One phase of training, from the models as they are given to the student as it is left."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from secateurs._data.isolation import isolated
from secateurs._data.models import named_tensors, throwaway
from secateurs._errors import SecateursError
from secateurs._graph.surgery.plan import Plan
from secateurs._progress import Progress
from secateurs._store.fingerprint import fingerprint
from secateurs._train.best_checkpoint import restore, snapshot
from secateurs._train.loop import TrainResult, train
from secateurs._train.losses import quickest_form
from secateurs._train.state import Recipe, RecipeSpec, TrainConfig, TrainState, prepare


@dataclass(frozen=True)
class Phase:
    """Which of a config's steps to take, and how. Plain data, which other processes can be sent."""

    steps: range
    plan: Plan | None = None  # the student's
    protected: Collection[str] = ()
    schedule: RecipeSpec | None = None  # a recipe that puts gates on the units


def train_phase(
    student: nn.Module,
    teacher: nn.Module,
    config: TrainConfig,
    phase: Phase,
    progress: Progress,
    folder: Path | None,
) -> tuple[TrainResult, np.ndarray | None]:
    """In place. With a schedule, also returns its score for every unit."""
    if config.processes.size > 1:
        restore(student, config.processes.broadcast(snapshot(student)))
    with isolated(config.seed), _trainable(student, phase.protected):
        state, recipes = _lesson(student, teacher, config, phase)
        file = folder and folder / f"secateurs-{fingerprint(_job(state, phase))}-training.stage"
        schedule = phase.schedule and phase.schedule.construct(state)
        recipes = [schedule, *recipes] if schedule else recipes
        outcome = train(state, recipes, progress, file, keeps_best=schedule is None)
        scores = schedule.finish() if schedule else None
    if outcome.steps < len(phase.steps):
        warnings.warn(
            f"Training stopped at step {phase.steps[outcome.steps] + 1:,}, where the loss was "
            "not a number, and kept the best weights from before. Look for NaN or infinite values "
            "in the data and in what augment= returns.",
            stacklevel=3,
        )
    return outcome, scores


def require_trainable(model: nn.Module, config: TrainConfig, protected: Collection[str]) -> None:
    """What would fail in training fails here, before any long work."""
    with isolated(config.seed), _trainable(student := throwaway(model), protected):
        state, _ = _lesson(student, model, config, Phase(range(config.steps)))
        quickest_form(state, state.config.feed.held_out[0])


def _lesson(
    student: nn.Module, teacher: nn.Module, config: TrainConfig, phase: Phase
) -> tuple[TrainState, list[Recipe]]:
    config = replace(config, steps=len(phase.steps), first_step=phase.steps.start)
    if any(map(_is_half, teacher.parameters())):
        teacher, config = throwaway(teacher).float(), replace(config, feed=config.feed.in_float())
    state = prepare(student, throwaway(teacher), phase.plan, config)
    return state, [each.construct(state) for each in config.recipes]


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


def _job(state: TrainState, phase: Phase) -> Iterator[Any]:
    """All that decides the config of the training."""
    config, feed = state.config, state.config.feed
    yield version("secateurs"), torch.__version__
    yield state.student, state.teacher, config.recipes, config.augment
    yield phase.steps, sorted(phase.protected), phase.schedule
    yield config.seed, config.processes.size
    yield [each.requires_grad for each in state.student.parameters()]
    yield from feed.held_out
    with isolated(config.seed):
        yield from map(
            feed.batch, range(min(feed.length, phase.steps.stop * config.processes.size))
        )
        # An edit to the models' code or to the augmentation's shows in nothing else.
        call = state.varied(feed.held_out[0].call)
        yield call.outputs(state.student), call.outputs(state.teacher)
