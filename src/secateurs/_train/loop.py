"""The training loop. Every step draws its own random numbers, so that it resumes exactly."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._data.isolation import isolated
from secateurs._progress import Progress
from secateurs._store.stage_file import read_stage, write_stage
from secateurs._train.keeper import Keeper, restore, snapshot
from secateurs._train.lesson import Lesson, Recipe, pace
from secateurs._train.losses import Form, batch_loss, quickest_form
from secateurs._train.norms import batch_norms, norm_buffers, reestimate
from secateurs._train.objective import main_error

_CHECKS = 4
_NORM_BATCHES = 16
_CHECKPOINT_SECONDS = 60


@dataclass(frozen=True)
class Outcome:
    steps: int  # fewer than were asked, if the loss stopped being a number
    loss_before: float
    loss_after: float


def averaging_share(step: int, steps: int) -> float:
    """Of the newest weights. The average looks back over about a tenth of the steps so far."""
    return max(1 / steps, 9 / (10 + step))


def train(
    lesson: Lesson,
    recipes: list[Recipe],
    progress: Progress,
    checkpoint: Path | None,
    *,
    keeps_best: bool,
) -> Outcome:
    student, course = lesson.student, lesson.course
    keeper = Keeper(lesson, recipes)
    # A repaired model is at its best with the statistics that it has, so those stay frozen.
    _reestimate(lesson, lesson.average)
    has_live_norms = bool(batch_norms(student)) and (keeper.offer(lesson.average) or not keeps_best)
    restore(student, keeper.weights)
    restore(lesson.average, keeper.weights)
    form, optimizer = quickest_form(lesson, course.feed.held_out[0]), _adam(lesson, recipes)
    parts = [student, lesson.average, *recipes]
    step, saved_at = _resume(checkpoint, lesson, parts, optimizer, keeper), time.monotonic()

    for _ in progress.over(range(step, course.steps), "Training"):
        for norm in batch_norms(student) if has_live_norms else ():
            norm.train()
        is_finite = _step(lesson, recipes, optimizer, form, step)
        student.eval()
        step += is_finite
        is_due = step * _CHECKS % course.steps < _CHECKS or not is_finite
        if is_due and keeps_best:
            if has_live_norms:
                _reestimate(lesson, lesson.average)
            keeper.offer(lesson.average)
            if step == course.steps or not is_finite:
                if has_live_norms:
                    _reestimate(lesson, student)
                keeper.offer(student)
        if not is_finite:
            break
        if checkpoint and (is_due or time.monotonic() > saved_at + _CHECKPOINT_SECONDS):
            state = {"step": step, "parts": [*map(snapshot, parts)], "adam": optimizer.state_dict()}
            write_stage(checkpoint, state | {"best": keeper.weights, "loss": keeper.loss})
            saved_at = time.monotonic()
    if keeps_best:
        restore(student, keeper.weights)
    student.zero_grad()
    return Outcome(step, keeper.first_loss, keeper.loss)


def _adam(lesson: Lesson, recipes: list[Recipe]) -> torch.optim.Adam:
    """Each tensor moves by a share of its own size: less if the model is large, or nearly right."""
    student, call = lesson.student, lesson.course.feed.held_out[0].call
    error = main_error(call.outputs(student), call.outputs(lesson.teacher), call).nan_to_num(1)
    boldness = lesson.course.team.told(1 + 4 * min(1, error.item()))
    trained = [each for each in student.parameters() if each.requires_grad]
    share = min(0.03, 0.002 * boldness * (1e6 / sum(each.numel() for each in trained)) ** 0.4)
    groups = []
    for each in (*trained, *(p for recipe in recipes for p in recipe.parameters())):
        if each.requires_grad:
            size = each.detach().square().mean().sqrt().item()
            size = min(max(size, 0.05), 0.2) if each.ndim < 2 or not size else size
            groups.append({"params": [each], "peak": share * size})
    return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)


def _step(
    lesson: Lesson, recipes: list[Recipe], optimizer: torch.optim.Adam, form: Form, step: int
) -> bool:
    """False, with the weights as they were, if the loss or a gradient is not a number."""
    course, done = lesson.course, (step + 0.5) / lesson.course.steps
    number = (course.first_step + step) * course.team.size + course.team.rank
    parts = lesson.student, *recipes
    for part in parts:
        part.zero_grad()
    with isolated(_seed(course.seed, number)), torch.enable_grad():
        pieces, total = course.feed.batch(number), torch.zeros(())
        for piece in pieces:
            for norm in batch_norms(lesson.student) if piece.size == 1 else ():
                norm.eval()
            loss = batch_loss(lesson, recipes, piece, form, done) * piece.size
            (loss / sum(each.size for each in pieces)).backward()
            total = total + loss.detach()
    trained = [each for part in parts for each in part.parameters() if each.requires_grad]
    for each in trained if course.team.size > 1 else ():
        each.grad = torch.zeros_like(each) if each.grad is None else each.grad
    gradients: list[Tensor] = [each.grad for each in trained if each.grad is not None]
    course.team.average([total, *gradients, *norm_buffers(lesson.student)])
    if not (total + nn.utils.get_total_norm(gradients)).isfinite():
        return False

    for recipe in recipes:
        recipe.before_update(done)
    nn.utils.clip_grad_norm_(lesson.student.parameters(), 10)
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * pace(done)
    optimizer.step()
    for recipe in recipes:
        recipe.after_update(done)
    for mean, newest in zip(lesson.average.parameters(), lesson.student.parameters(), strict=True):
        if newest.requires_grad:
            mean.lerp_(newest, averaging_share(step, course.steps))
    return True


def _seed(seed: int, number: int) -> int:
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0])


def _reestimate(lesson: Lesson, model: nn.Module) -> None:
    def calls() -> Iterator[Call]:
        for number in range(_NORM_BATCHES):
            yield from (piece.call for piece in lesson.course.feed.batch(number))

    with isolated(lesson.course.seed):
        reestimate(model, calls())
    lesson.course.team.average(norm_buffers(model))


def _resume(
    checkpoint: Path | None,
    lesson: Lesson,
    parts: list[nn.Module],
    optimizer: torch.optim.Adam,
    keeper: Keeper,
) -> int:
    """Returns the number of steps that are done. Only the first process has a checkpoint."""
    state = lesson.course.team.told(checkpoint and read_stage(checkpoint))
    if not state:
        return 0
    for part, weights in zip(parts, state["parts"], strict=True):
        restore(part, weights)
    optimizer.load_state_dict(state["adam"])
    keeper.weights, keeper.loss = state["best"], state["loss"]
    return state["step"]
