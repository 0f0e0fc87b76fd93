"""The training loss of one batch, in the fastest precision and memory format that work."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secateurs._audit.outputs.pairing import main_of
from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call, Outputs
from secateurs._data.devices import has_bfloat16
from secateurs._data.models import count_parameters
from secateurs._errors import SecateursError, summarise
from secateurs._graph.surgery.apply import sliced
from secateurs._train.features import capture_outputs
from secateurs._train.objective import LABEL_SHARE, class_logits, class_loss, relative_error
from secateurs._train.state import Recipe, StepContext, TrainState

_BFLOAT16_ABOVE = 100_000  # parameters
_FEATURE_WEIGHT = 30


@dataclass(frozen=True)
class ComputeMode:
    """The precision and the memory format of the forward pass."""

    bfloat16: bool = False
    channels_last: bool = False


class _Caller(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Call) -> Outputs:
        return Outputs.of(call.fresh().apply(self.model))


def outputs_with(model: nn.Module, weights: dict[str, Tensor], call: Call) -> Outputs:
    """Run the model with `weights` in place of its own parameters of the same names."""
    named = {f"model.{name}": tensor for name, tensor in weights.items()}
    return torch.func.functional_call(_Caller(model), named, (call,))


def fastest_mode(state: TrainState, batch: Batch) -> ComputeMode:
    """Return the fastest mode in which a forward and a backward pass succeed."""
    device = next(state.student.parameters()).device
    bfloat16 = has_bfloat16(device) and count_parameters(state.teacher) > _BFLOAT16_ABOVE
    for mode in dict.fromkeys([ComputeMode(bfloat16, True), ComputeMode(bfloat16), ComputeMode()]):
        try:
            with torch.enable_grad():
                batch_loss(state, (), batch, mode, 0).backward()
            state.student.zero_grad()
            return mode
        except RuntimeError as error:
            failure = error
    raise SecateursError(f"The student cannot be trained ({summarise(failure)}).") from failure


def batch_loss(
    state: TrainState, recipes: Sequence[Recipe], batch: Batch, mode: ComputeMode, done: float
) -> Tensor:
    """Return the loss on the outputs and the matched features, plus the recipes' penalties."""
    is_varied = (call := state.augmented(batch.call)) is not batch.call
    if mode.channels_last:
        call = trees.mapped(_channels_last, call)
    weights = {name: each for recipe in recipes for name, each in recipe.weights(done).items()}
    captured = {*state.matches, *(path for recipe in recipes for path in recipe.captured)}
    device = next(state.student.parameters()).device.type
    with (
        # Inside another autocast, even one that is off, cached weights would outlive the step.
        torch.autocast(device, torch.bfloat16, mode.bfloat16, cache_enabled=False),
        capture_outputs(state.teacher, state.matches) as expected,
        capture_outputs(state.student, captured) as features,
    ):
        theirs, own = call.outputs(state.teacher), outputs_with(state.student, weights, call)
    # An augmentation may have moved the pixels, and per-pixel labels do not move with them.
    labels_are_stale = state.config.augment and batch.labels is not None and batch.labels.ndim > 2
    # Nor do we know that our own flips and splices keep an example's class.
    labels_are_stale = labels_are_stale or (state.config.augment == "auto" and is_varied)
    loss, step = output_loss(
        state, recipes, Batch(call, None if labels_are_stale else batch.labels), own, theirs
    )
    for path, axes in state.matches.items():
        with suppress(KeyError):  # a block may not run for every batch
            wanted = sliced(expected[path], axes)
            error = relative_error(features[path], wanted, call, is_output=False)
            loss = loss + _FEATURE_WEIGHT * error / len(state.matches)
    step = replace(step, batch=batch, features=features, done=done)
    return loss + sum(recipe.penalty(step) for recipe in recipes)


def output_loss(
    state: TrainState,
    recipes: Sequence[Recipe],
    batch: Batch,
    own: list[Tensor],
    theirs: list[Tensor],
) -> tuple[Tensor, StepContext]:
    """Return the loss between the student's and the teacher's outputs, and the recipes' context."""
    task, call, (main, _), (expected, _) = state.task, batch.call, *map(main_of, (own, theirs))
    logits = class_logits(task, own, theirs, batch)
    step = StepContext(batch, call, own, logits, {}, 0)
    targets = [x for recipe in recipes if logits and (x := recipe.targets(logits)) is not None]
    if logits and targets:
        return F.cross_entropy(logits.student, torch.stack(targets).mean(0)), step
    loss = class_loss(task, logits) if logits else main.new_zeros((), dtype=torch.float32)
    if task.name == "regression" and batch.labels is not None:
        labels = batch.labels.to(expected.device).reshape(expected.shape)
        loss = loss + LABEL_SHARE * relative_error(main, labels.float(), call)
    # Without labels, logits cannot be told from regression outputs, whose absolute values matter.
    # So the squared error is added for both.
    for first, second in zip(own, theirs, strict=False):
        is_paired = second.is_floating_point() and first.shape == second.shape and second.numel()
        if is_paired and not (first is main and task.name == "language_modelling"):
            loss = loss + relative_error(first, second, call)
    return loss, step


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
