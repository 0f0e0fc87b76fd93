"""The training loop. Every step seeds its own random numbers, so that a run resumes exactly."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._clock import Clock
from secateurs._data.isolation import isolated
from secateurs._progress import Progress
from secateurs._store.stage_file import read_stage, write_stage
from secateurs._train.best_checkpoint import BestCheckpoint, restore, snapshot
from secateurs._train.losses import ComputeMode, batch_loss, fastest_mode
from secateurs._train.norms import batch_norms, norm_buffers, reestimate
from secateurs._train.objective import main_error
from secateurs._train.state import Recipe, TrainState, lr_factor

_VALIDATIONS = 4
_NORM_BATCHES = 16
_CHECKPOINT_SECONDS = 60
_TIMED_STEPS = 9


@dataclass(frozen=True)
class TrainResult:
    """How far a training got, and its loss on the held-out examples."""

    steps: int  # fewer than were asked, if the loss became NaN or infinite
    loss_before: float
    loss_after: float


def _averaging_rate(step: int, steps: int) -> float:
    """Return the newest weights' share in a running average over about a tenth of the steps."""
    return max(1 / steps, 9 / (10 + step))


def train(
    state: TrainState,
    recipes: list[Recipe],
    progress: Progress,
    checkpoint: Path | None,
    *,
    keeps_best: bool,
) -> TrainResult:
    """Train the student in place, resuming from `checkpoint` if that file exists."""
    student, config = state.student, state.config
    best = BestCheckpoint(state, recipes)
    # New BatchNorm statistics usually harm a repaired model, so they are used only if they help.
    _reestimate(state, state.average)
    updates_norms = bool(batch_norms(student)) and (best.update(state.average) or not keeps_best)
    restore(student, best.weights)
    restore(state.average, best.weights)
    mode, optimizer = fastest_mode(state, config.data.held_out[0]), _adam(state, recipes)
    parts = [student, state.average, *recipes]
    step, saved_at = _resume(checkpoint, state, parts, optimizer, best), time.monotonic()

    for _ in progress.over(range(step, config.steps), "Training"):
        for norm in batch_norms(student) if updates_norms else ():
            norm.train()
        is_finite = _step(state, recipes, optimizer, mode, step)
        student.eval()
        step += is_finite
        should_validate = step * _VALIDATIONS % config.steps < _VALIDATIONS or not is_finite
        if should_validate and keeps_best:
            is_last = step == config.steps or not is_finite
            for model in (state.average, student) if is_last else (state.average,):
                if updates_norms:
                    _reestimate(state, model)
                best.update(model)
        if not is_finite:
            break
        if checkpoint and (should_validate or time.monotonic() > saved_at + _CHECKPOINT_SECONDS):
            saved = {"step": step, "parts": [*map(snapshot, parts)], "adam": optimizer.state_dict()}
            write_stage(checkpoint, saved | {"best": best.weights, "loss": best.loss})
            saved_at = time.monotonic()
    if keeps_best:
        restore(student, best.weights)
    student.zero_grad()
    return TrainResult(step, best.first_loss, best.loss)


def expected_seconds(state: TrainState, recipes: list[Recipe], clock: Clock) -> float:
    """Estimate the time of `train` from its first steps, which change the student."""
    config, times = state.config, [clock.elapsed]
    mode, optimizer = fastest_mode(state, config.data.held_out[0]), _adam(state, recipes)
    for step in range(min(_TIMED_STEPS, config.steps)):
        _step(state, recipes, optimizer, mode, step)
        times.append(clock.elapsed)
    # A validation runs both models on the held-out batches, which takes about half a step each.
    validating = _VALIDATIONS * (len(config.data.held_out) + _NORM_BATCHES)
    return float(np.median(np.diff(times))) * (config.steps + validating)


def _adam(state: TrainState, recipes: list[Recipe]) -> torch.optim.Adam:
    """Build an optimizer whose learning rate for each tensor is proportional to the tensor's RMS.

    The rate is lower for a large model, and for one that is already close to its teacher.
    """
    student, call = state.student, state.config.data.held_out[0].call
    error = main_error(call.outputs(student), call.outputs(state.teacher), call).nan_to_num(1)
    error_factor = state.config.processes.broadcast(1 + 4 * min(1, error.item()))
    trained = [each for each in student.parameters() if each.requires_grad]
    rate = min(0.03, 0.002 * error_factor * (1e6 / sum(each.numel() for each in trained)) ** 0.4)
    groups = []
    for each in (*trained, *(p for recipe in recipes for p in recipe.parameters())):
        if each.requires_grad:
            size = each.detach().square().mean().sqrt().item()
            size = min(max(size, 0.05), 0.2) if each.ndim < 2 or not size else size
            groups.append({"params": [each], "peak": rate * size})
    return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)


def _step(
    state: TrainState,
    recipes: list[Recipe],
    optimizer: torch.optim.Adam,
    mode: ComputeMode,
    step: int,
) -> bool:
    """Take one step. Return False, with the weights unchanged, if the loss is not finite."""
    config, done = state.config, (step + 0.5) / state.config.steps
    number = (config.first_step + step) * config.processes.size + config.processes.rank
    parts = state.student, *recipes
    for part in parts:
        part.zero_grad()
    with isolated(_seed(config.seed, number)), torch.enable_grad():
        pieces, total = config.data.batch(number), torch.zeros(())
        for piece in pieces:
            for norm in batch_norms(state.student) if piece.size == 1 else ():
                norm.eval()
            loss = batch_loss(state, recipes, piece, mode, done) * piece.size
            (loss / sum(each.size for each in pieces)).backward()
            total = total + loss.detach()
    trained = [each for part in parts for each in part.parameters() if each.requires_grad]
    for each in trained if config.processes.size > 1 else ():
        each.grad = torch.zeros_like(each) if each.grad is None else each.grad
    gradients: list[Tensor] = [each.grad for each in trained if each.grad is not None]
    config.processes.average([total, *gradients, *norm_buffers(state.student)])
    if not (total + nn.utils.get_total_norm(gradients)).isfinite():
        return False

    for recipe in recipes:
        recipe.before_update(done)
    nn.utils.clip_grad_norm_(state.student.parameters(), 10)
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * lr_factor(done)
    optimizer.step()
    for recipe in recipes:
        recipe.after_update(done)
    for mean, newest in zip(state.average.parameters(), state.student.parameters(), strict=True):
        if newest.requires_grad:
            mean.lerp_(newest, _averaging_rate(step, config.steps))
    return True


def _seed(seed: int, number: int) -> int:
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0])


def _reestimate(state: TrainState, model: nn.Module) -> None:
    batches = map(state.config.data.batch, range(_NORM_BATCHES))
    with isolated(state.config.seed):
        reestimate(model, (piece.call for pieces in batches for piece in pieces))
    state.config.processes.average(norm_buffers(model))


def _resume(
    checkpoint: Path | None,
    state: TrainState,
    parts: list[nn.Module],
    optimizer: torch.optim.Adam,
    best: BestCheckpoint,
) -> int:
    """Load the first process's checkpoint, if any, and return the number of steps done."""
    saved = state.config.processes.broadcast(checkpoint and read_stage(checkpoint))
    if not saved:
        return 0
    for part, weights in zip(parts, saved["parts"], strict=True):
        restore(part, weights)
    optimizer.load_state_dict(saved["adam"])
    best.weights, best.loss = saved["best"], saved["loss"]
    return saved["step"]
