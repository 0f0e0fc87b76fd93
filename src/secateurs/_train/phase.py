"""Running one phase of training: preparing the models, the checkpoint file and the loop."""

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

from secateurs._clock import Clock
from secateurs._data.fingerprint import fingerprint
from secateurs._data.isolation import isolated
from secateurs._data.models import named_tensors, own_copy, throwaway
from secateurs._errors import SecateursError
from secateurs._graph.surgery.plan import Plan
from secateurs._progress import Progress
from secateurs._train.best_checkpoint import restore, snapshot
from secateurs._train.loop import TrainResult, expected_seconds, train
from secateurs._train.losses import fastest_mode
from secateurs._train.state import Recipe, RecipeSpec, TrainConfig, TrainState, prepare


@dataclass(frozen=True)
class Phase:
    """A range of the training's steps, with its settings. It can be sent to other processes."""

    steps: range
    plan: Plan | None = None  # how the student was cut from the teacher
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
    """Train the student in place. With a schedule, also return its score for every unit."""
    if config.processes.size > 1:
        restore(student, config.processes.broadcast(snapshot(student)))
    with isolated(config.seed), _trainable(student, phase.protected):
        state, recipes = _prepare_phase(student, teacher, config, phase)
        file = (
            folder and folder / f"secateurs-{fingerprint(_identity(state, phase))}-training.stage"
        )
        schedule = phase.schedule and phase.schedule.construct(state)
        recipes = [schedule, *recipes] if schedule else recipes
        result = train(state, recipes, progress, file, keeps_best=schedule is None)
        scores = schedule.finish() if schedule else None
    if result.steps < len(phase.steps):
        warnings.warn(
            f"Training stopped at step {phase.steps[result.steps] + 1:,}, where the loss was "
            "not a number, and kept the best weights from before. Look for NaN or infinite values "
            "in the data and in what augment= returns.",
            stacklevel=3,
        )
    return result, scores


def require_trainable(model: nn.Module, config: TrainConfig, protected: Collection[str]) -> None:
    """Try one training step, so that an error is raised before any long work."""
    with isolated(config.seed), _trainable(student := throwaway(model), protected):
        state, _ = _prepare_phase(student, model, config, Phase(range(config.steps)))
        fastest_mode(state, state.config.data.held_out[0])


def phase_seconds(
    student: nn.Module, teacher: nn.Module, config: TrainConfig, phase: Phase, clock: Clock
) -> float:
    """Estimate how long `train_phase` would take. The student is not changed."""
    with isolated(config.seed), _trainable(student := own_copy(student), phase.protected):
        return expected_seconds(*_prepare_phase(student, teacher, config, phase), clock)


def _prepare_phase(
    student: nn.Module, teacher: nn.Module, config: TrainConfig, phase: Phase
) -> tuple[TrainState, list[Recipe]]:
    config = replace(config, steps=len(phase.steps), first_step=phase.steps.start)
    if any(map(_is_half, teacher.parameters())):
        teacher, config = throwaway(teacher).float(), replace(config, data=config.data.as_float32())
    state = prepare(student, throwaway(teacher), phase.plan, config)
    return state, [each.construct(state) for each in config.recipes]


@contextmanager
def _trainable(model: nn.Module, protected: Collection[str]) -> Iterator[None]:
    """Put the model in float32, and make its unprotected parameters trainable for a while.

    Parameters that the user has frozen stay frozen, unless all of them are.
    """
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


def _identity(state: TrainState, phase: Phase) -> Iterator[Any]:
    """Yield everything that affects the training, so that only the same run resumes from a file."""
    config, data = state.config, state.config.data
    yield version("secateurs"), torch.__version__
    yield state.student, state.teacher, config.recipes, config.augment
    yield phase.steps, sorted(phase.protected), phase.schedule
    yield config.seed, config.processes.size
    yield [each.requires_grad for each in state.student.parameters()]
    yield from data.held_out
    with isolated(config.seed):
        used = min(data.length, phase.steps.stop * config.processes.size)
        yield from map(data.batch, range(used))
        # Only the outputs reveal a change to the code of the models or the augmentation.
        call = state.augmented(data.held_out[0].call)
        yield call.outputs(state.student), call.outputs(state.teacher)
