"""The loss of one batch, in the quickest form that the device and the models take."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call, Outputs
from secateurs._data.models import count_parameters
from secateurs._errors import SecateursError, summarise
from secateurs._evaluate.pairing import main_of
from secateurs._train.features import matched, tapped
from secateurs._train.objective import LABEL_SHARE, class_loss, class_scores, relative_error
from secateurs._train.state import Recipe, Step, TrainState

_WORTH_HALVING = 100_000  # parameters
_FEATURE_WEIGHT = 30


@dataclass(frozen=True)
class Form:
    bfloat16: bool = False
    channels_last: bool = False


class _Caller(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Call) -> Outputs:
        return Outputs.of(call.fresh().apply(self.model))


def outputs_with(model: nn.Module, weights: dict[str, Tensor], call: Call) -> Outputs:
    named = {f"model.{name}": tensor for name, tensor in weights.items()}
    return torch.func.functional_call(_Caller(model), named, (call,))


def quickest_form(state: TrainState, batch: Batch) -> Form:
    device = next(state.student.parameters()).device
    halves = _has_bfloat16(device) and count_parameters(state.teacher) > _WORTH_HALVING
    for form in dict.fromkeys([Form(halves, True), Form(halves), Form()]):
        try:
            with torch.enable_grad():
                batch_loss(state, (), batch, form, 0).backward()
            state.student.zero_grad()
            return form
        except RuntimeError as error:
            failure = error
    raise SecateursError(f"The student cannot be trained ({summarise(failure)}).") from failure


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def batch_loss(
    state: TrainState, recipes: Sequence[Recipe], batch: Batch, form: Form, done: float
) -> Tensor:
    call = state.varied(batch.call)
    if form.channels_last:
        call = trees.mapped(_channels_last, call)
    weights = {name: each for recipe in recipes for name, each in recipe.weights(done).items()}
    taps = {*state.matches, *(path for recipe in recipes for path in recipe.taps)}
    device = next(state.student.parameters()).device.type
    with (
        # Inside another autocast, even one that is off, cached weights would outlive the step.
        torch.autocast(device, torch.bfloat16, form.bfloat16, cache_enabled=False),
        tapped(state.teacher, state.matches) as wanted,
        tapped(state.student, taps) as features,
    ):
        theirs, own = call.outputs(state.teacher), outputs_with(state.student, weights, call)
    # An augmentation may have moved the pixels away from their labels.
    has_moved = state.config.augment and batch.labels is not None and batch.labels.ndim > 2
    loss, step = output_loss(
        state, recipes, Batch(call, None if has_moved else batch.labels), own, theirs
    )
    for path, axes in state.matches.items():
        with suppress(KeyError):  # a block may not run for every batch
            error = relative_error(
                features[path], matched(wanted[path], axes), call, is_output=False
            )
            loss = loss + _FEATURE_WEIGHT * error / len(state.matches)
    step = replace(step, batch=batch, features=features, done=done)
    return loss + sum(recipe.penalty(step) for recipe in recipes)


def output_loss(
    state: TrainState,
    recipes: Sequence[Recipe],
    batch: Batch,
    own: list[Tensor],
    theirs: list[Tensor],
) -> tuple[Tensor, Step]:
    task, call, (main, _), (wanted, _) = state.task, batch.call, *map(main_of, (own, theirs))
    scores = class_scores(task, own, theirs, batch)
    step = Step(batch, call, own, scores, {}, 0)
    targets = [x for recipe in recipes if scores and (x := recipe.targets(scores)) is not None]
    if scores and targets:
        return F.cross_entropy(scores.student, torch.stack(targets).mean(0)), step
    loss = class_loss(task, scores) if scores else main.new_zeros((), dtype=torch.float32)
    if task.name == "regression" and batch.labels is not None:
        labels = batch.labels.to(wanted.device).reshape(wanted.shape)
        loss = loss + LABEL_SHARE * relative_error(main, labels.float(), call)
    # Without labels, scores of classes cannot be broadcast from numbers whose level matters too.
    for first, second in zip(own, theirs, strict=False):
        is_paired = second.is_floating_point() and first.shape == second.shape and second.numel()
        if is_paired and not (first is main and task.name == "language_modelling"):
            loss = loss + relative_error(first, second, call)
    return loss, step


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
