"""Predicting the KL divergence that each type, width and removed block would add.

The gradient of a token that is drawn from the model's own distribution gives the Fisher
information. It is passed back one block at a time, from inputs that the forward pass left on disk.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

import torch
from torch import Tensor

from secateurs._data.decoders import Passage, matrix_of
from secateurs._data.spool import Spool
from secateurs._fit.decoder.stack import Context, Stack, linear_layers, watching
from secateurs._fit.decoder.type_losses import factored, type_losses
from secateurs._fit.moments import Gram, damped_cholesky, damping_for
from secateurs._fit.precision import exact_products
from secateurs._fit.weight_types import WeightType, input_errors
from secateurs._progress import Progress

_SAMPLED_ROWS, _SAMPLED_TOKENS = 24, 256
_WIDTH_STEPS, _LEAST_WIDTH = 12, 0.25


@dataclass
class Sensitivity:
    """Divergences for each token, in plain values that a workdir can hold."""

    losses: dict[str, dict[str, float]] = field(default_factory=dict)  # by weight and type
    table_grams: dict[str, Tensor] = field(
        default_factory=dict
    )  # by which their rows' errors count
    # By block: its feed-forward units, the most needed first, and the loss at each width.
    orders: dict[int, list[int]] = field(default_factory=dict)
    width_losses: dict[int, dict[int, float]] = field(default_factory=dict)
    removal_losses: dict[int, float] = field(default_factory=dict)
    probabilities: Tensor | None = None  # the mean of each token's


class _Moments:
    """One layer's inputs, each weighted by the gradient at its output, and those gradients."""

    def __init__(self, types: Sequence[WeightType]) -> None:
        self._inputs, self.outputs, self.count = Gram(may_keep_rows=False), torch.zeros(()), 0
        self._input_types = {x.name: x.input_type for x in types}
        self._rounding = dict.fromkeys(filter(None, self._input_types.values()), 0.0)

    def add(self, inputs: Tensor, gradients: Tensor) -> None:
        squares = gradients.flatten(0, -2).square()
        self._inputs.add((inputs.flatten(0, -2) * squares.sum(1, keepdim=True).sqrt())[None])
        self.outputs, self.count = self.outputs + squares.sum(0), self.count + len(squares)

    def add_rounding(self, inputs: Tensor, gradients: Tensor) -> None:
        """Add what rounding the inputs costs, given the gradients at the inputs."""
        for kind in self._rounding:
            moved = torch.linalg.vecdot(input_errors(inputs, kind), gradients)
            self._rounding[kind] += float(moved.square().sum())

    def with_rounded_inputs(self, losses: dict[str, float], tokens: int) -> dict[str, float]:
        """Add to each type's loss what its kernel loses by rounding the inputs.

        One huge input ruins its whole block, so at equal bits the blocks' length can decide.
        """
        twice = {name: self._rounding[x] if x else 0 for name, x in self._input_types.items()}
        return {name: loss + twice[name] / (2 * tokens) for name, loss in losses.items()}

    def gram(self, tokens: int) -> Tensor:
        """Return H for which an error e in a typical row adds the divergence e H e."""
        return self._inputs.total()[0] / (2 * tokens)


def measure_sensitivity(
    stack: Stack,
    passages: Sequence[Passage],
    types: Sequence[WeightType],
    width_step: int | None,
    progress: Progress,
) -> Sensitivity:
    """Widths are ranked only if there is a `width_step`, of which they are to be multiples."""
    found, tokens = Sensitivity(), sum(len(each.ids) for each in passages)
    with closing(Spool[Tensor]()) as hidden, closing(Spool[Context]()) as contexts:
        for passage in passages:
            first, context = stack.enter(passage)
            hidden.append(first)
            contexts.append(context)
        for number, block in enumerate(progress.over(stack.blocks, "Running the blocks")):
            with stack.loaded(block):
                for n, context in enumerate(contexts):
                    hidden.append(context.run(number, block, hidden[number * len(passages) + n]))

        def states(number: int) -> list[Tensor]:
            return [hidden[number * len(passages) + n] for n in range(len(passages))]

        head = _Moments(types)
        gradients = _from_the_logits(stack, states(len(stack.blocks)), contexts, found, head)
        backwards = range(len(stack.blocks))[::-1]
        for number in progress.over(backwards, "Measuring each block's sensitivity"):
            with stack.loaded(stack.blocks[number]):
                gradients, moments = _through_block(
                    stack, number, states(number), gradients, contexts, found, types
                )
                _add_block(found, stack, number, moments, tokens, types, width_step)
    _add_tables(found, stack, head, gradients, passages, types)
    return found


def _from_the_logits(
    stack: Stack,
    states: list[Tensor],
    contexts: Spool[Context],
    found: Sensitivity,
    moments: _Moments,
) -> list[Tensor]:
    gradients, seen, total = list[Tensor](), list[Tensor](), torch.zeros(())
    for state, context in zip(states, contexts, strict=True):
        with torch.enable_grad(), watching({"": stack.head}, lambda _, x, y: seen.append(x)):
            logits = stack.after_blocks(state := state.detach().requires_grad_(), context)
        pull = logits.detach().softmax(1)
        total = total + pull.sum(0)
        is_passed = pull.cumsum(1) < torch.rand(len(pull), 1).to(pull)
        drawn = is_passed.sum(1).clamp(max=pull.shape[1] - 1)
        pull[torch.arange(len(pull)), drawn] -= 1
        at_the_state, at_the_head = torch.autograd.grad(logits, [state, seen[-1]], pull)
        gradients.append(at_the_state)
        moments.add(inputs := seen.pop().detach(), pull)
        moments.add_rounding(inputs, at_the_head)
    found.probabilities = total.cpu() / moments.count
    return gradients


def _through_block(
    stack: Stack,
    number: int,
    states: list[Tensor],
    gradients: list[Tensor],
    contexts: Spool[Context],
    found: Sensitivity,
    types: Sequence[WeightType],
) -> tuple[list[Tensor], dict[str, _Moments]]:
    block, earlier, removal = stack.blocks[number], [], 0.0
    layers = {name: linear_layers(block)[name] for name in stack.shapes[number].inputs}
    moments, rounds = {name: _Moments(types) for name in layers}, any(x.input_type for x in types)
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def keep(name: str, inputs: Tensor, output: Tensor) -> None:
        seen[name] = inputs.detach(), output.requires_grad_()

    for state, gradient, context in zip(states, gradients, contexts, strict=True):
        with torch.enable_grad(), watching(layers, keep):
            output = context.run(number, block, state := state.detach().requires_grad_())
        *inner, outer = torch.autograd.grad(
            output, [*(seen[name][1] for name in layers), state], gradient
        )
        for name, each in zip(layers, inner, strict=True):
            moments[name].add(seen[name][0], each)
            if rounds and each.numel():
                moments[name].add_rounding(seen[name][0], each @ matrix_of(layers[name]))
        removal += float((gradient * (output - state).detach()).sum(-1).square().sum())
        earlier.append(outer)
    found.removal_losses[number] = removal / (2 * sum(each.shape[1] for each in states))
    return earlier, moments


@exact_products()
def _add_block(
    found: Sensitivity,
    stack: Stack,
    number: int,
    moments: dict[str, _Moments],
    tokens: int,
    types: Sequence[WeightType],
    width_step: int | None,
) -> None:
    shape = stack.shapes[number]
    for name, own in moments.items():
        matrix, gram = matrix_of(stack.blocks[number].get_submodule(name)), own.gram(tokens)
        factor = factored(gram, damping_for(len(gram), own.count))
        rows = own.outputs / own.outputs.sum().clamp_min(1e-30)
        losses = type_losses(matrix, rows, factor, types, _SAMPLED_ROWS)
        found.losses[stack.key(number, name)] = own.with_rounded_inputs(losses, tokens)
        if width_step and shape.producers and name == shape.last:
            curve = _width_curve(matrix * rows.sqrt()[:, None], factor, width_step)
            found.orders[number], found.width_losses[number] = curve


def _add_tables(
    found: Sensitivity,
    stack: Stack,
    head: _Moments,
    gradients: list[Tensor],
    passages: Sequence[Passage],
    types: Sequence[WeightType],
) -> None:
    """A looked-up row's error counts by the gradient at the first block's input."""
    ids, pulls = torch.cat([each.ids for each in passages]), torch.cat(gradients, 1)[0]
    table, output = stack.keys[stack.table], stack.keys[stack.head]
    grams = {output: head.gram(len(ids))}
    width = matrix_of(stack.table).shape[1]
    by_lookup = pulls.T @ pulls / (2 * len(ids))
    by_lookup = by_lookup if pulls.shape[1] == width else torch.eye(width, device=stack.device)
    grams[table] = grams.get(table, 0) + by_lookup
    for key, module in {table: stack.table, output: stack.head}.items():
        matrix = matrix_of(module)
        rows = torch.bincount(ids.clamp(max=len(matrix) - 1), minlength=len(matrix)) / len(ids)
        with exact_products():
            factor = factored(grams[key], damping_for(width, len(ids)))
            found.losses[key] = type_losses(matrix, rows.to(matrix), factor, types, _SAMPLED_TOKENS)
    found.losses[output] = head.with_rounded_inputs(found.losses[output], len(ids))
    found.table_grams = {key: each.cpu() for key, each in grams.items()}


def _width_curve(matrix: Tensor, factor: Tensor, step: int) -> tuple[list[int], dict[int, float]]:
    """Remove columns in rounds by Optimal Brain Surgeon, and return their order and the losses."""
    width, inverse = matrix.shape[1], torch.cholesky_inverse(factor)
    stride = step * max(round(width * (1 - _LEAST_WIDTH) / _WIDTH_STEPS / step), 1)
    left, removed = torch.arange(width, device=matrix.device), list[int]()
    losses, total = {width: 0.0}, 0.0
    for smaller in range((width - 1) // stride * stride, int(_LEAST_WIDTH * width) - 1, -stride):
        if smaller < step:
            break
        order = (matrix.square().sum(0) / inverse.diagonal()).argsort(descending=True, stable=True)
        kept, gone = order[:smaller], order[smaller:]
        root = damped_cholesky(inverse[gone][:, gone][None], 0)[0]
        errors, across = (
            torch.linalg.solve_triangular(root, each, upper=False)
            for each in (matrix[:, gone].T, inverse[gone][:, kept])
        )
        matrix = matrix[:, kept] - errors.T @ across
        inverse = inverse[kept][:, kept] - across.T @ across
        left, removed = left[kept], left[gone].tolist() + removed
        losses[smaller] = total = total + float(errors.square().sum())
    return left.tolist() + removed, losses
