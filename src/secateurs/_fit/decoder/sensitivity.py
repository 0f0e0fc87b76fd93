"""Predicting the KL divergence that each type, width and removed block would add.

A random direction of the logits, with their Fisher information as its covariance, is passed back
one block at a time, from inputs that the forward pass left on disk.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from secateurs._data.decoders import Passage, matrix_of, token_count
from secateurs._data.spool import Spool
from secateurs._fit.decoder.equalization import Weighed, balanced, find_links
from secateurs._fit.decoder.stack import Context, Stack, watching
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
    table_grams: dict[str, Tensor] = field(default_factory=dict)  # by which rows' errors count
    table_uses: dict[str, Tensor] = field(default_factory=dict)  # each row's share of its errors
    # By weight: how much its errors count at each row of its inputs, and each passage's rows.
    row_weights: dict[str, tuple[Tensor, list[int]]] = field(default_factory=dict)
    links: dict[int, list[tuple]] = field(default_factory=dict)  # by block, the fields of each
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

    def summary(self, matrix: Tensor, tokens: int) -> Weighed:
        factor = factored(self.gram(tokens), damping_for(matrix.shape[1], self.count))
        return Weighed(matrix, self.outputs / self.outputs.sum().clamp_min(1e-30), factor)


def measure_sensitivity(
    stack: Stack,
    passages: Sequence[Passage],
    sampled: int,
    types: Sequence[WeightType],
    width_step: int | None,
    progress: Progress,
) -> Sensitivity:
    """All passages get their rows' weights, and the first `sampled` predict the blocks' losses.

    Widths are ranked only if there is a `width_step`, of which they are to be multiples.
    """
    with (
        closing(Spool[Tensor]()) as hidden,
        closing(Spool[Context]()) as contexts,
        closing(Spool[Tensor]()) as gradients,
    ):
        for passage in passages:
            first, context = stack.enter(passage)
            hidden.append(first)
            contexts.append(context)
        for number, block in enumerate(progress.over(stack.blocks, "Running the blocks")):
            with stack.loaded(block), stack.quickly(block):
                for n, context in enumerate(contexts):
                    hidden.append(context.run(number, block, hidden[number * len(passages) + n]))
        backward = _Backward(stack, passages, types, contexts, hidden, gradients)
        with stack.quickly(stack.head):
            head, numbers = backward.from_the_logits(), range(len(stack.blocks))[::-1]
        for number in progress.over(numbers, "Measuring each block's sensitivity"):
            with stack.loaded(stack.blocks[number]):
                backward.through_block(number, sampled, width_step)
        backward.into_the_table(head)
    return backward.found


@dataclass(frozen=True)
class _Backward:
    stack: Stack
    passages: Sequence[Passage]
    types: Sequence[WeightType]
    contexts: Spool[Context]
    hidden: Spool[Tensor]  # block after block, each passage's input
    gradients: Spool[Tensor]  # at those, under the same numbers
    found: Sensitivity = field(default_factory=Sensitivity)

    def from_the_logits(self) -> _Moments:
        stack, moments = self.stack, _Moments(self.types)
        seen, total = list[Tensor](), torch.zeros(())
        for n, context in enumerate(self.contexts):
            with torch.enable_grad(), watching({"": stack.head}, lambda _, x, y: seen.append(x)):
                place = self._place(len(stack.blocks), n)
                state = self.hidden[place].detach().requires_grad_()
                logits = stack.after_blocks(state, context)
            chances = logits.detach().softmax(1)
            total = total + chances.sum(0)
            # Random signs vary far less than the gradient of one drawn token does.
            pull = chances.sqrt().copysign_(torch.randint_like(chances, -1, 1, dtype=torch.int8))
            pull.addcmul_(chances, pull.sum(1, keepdim=True), value=-1)
            at_the_state, at_the_head = torch.autograd.grad(logits, [state, seen[-1]], pull)
            self.gradients[place] = at_the_state
            moments.add(inputs := seen.pop().detach(), pull.norm(dim=1, keepdim=True))
            moments.add_rounding(inputs, at_the_head)
        self.found.probabilities = total.cpu() / moments.count
        return moments

    def through_block(self, number: int, sampled: int, width_step: int | None) -> None:
        stack, found, count = self.stack, self.found, len(self.passages)
        block, shape = stack.blocks[number], stack.shapes[number]
        layers = {name: block.get_submodule(name) for name in shape.inputs}
        moments = {name: _Moments(self.types) for name in layers}
        # A row's rounding errors grow with its weights.
        sizes = {name: matrix_of(x).norm(dim=1).square() for name, x in layers.items()}
        weights, removals = {name: dict[int, Tensor]() for name in layers}, dict[int, float]()

        def passed(passages: range) -> Iterator[tuple[int, str, Tensor, Tensor]]:
            with stack.quickly(block):
                for n in passages:
                    seen, removals[n] = self._through(number, n, layers)
                    for name, (inputs, gradient) in seen.items():
                        weights[name][n] = (gradient.square() @ sizes[name]).flatten().cpu()
                        yield n, name, inputs, gradient

        for _, name, inputs, gradient in passed(range(sampled)):
            moments[name].add(inputs, gradient)
        losses, scales = self._predicted(number, moments, sampled, width_step)
        # Inputs are rounded once they are equalized, so that is measured on the last passages.
        first, rounds = count - sampled, any(x.input_type for x in self.types)
        rest = range(min(first, sampled) if rounds else sampled, count)
        for n, name, inputs, gradient in passed(rest):
            if rounds and n >= first and gradient.numel():
                at_the_inputs = gradient @ matrix_of(layers[name]) * scales[name]
                moments[name].add_rounding(inputs / scales[name], at_the_inputs)
        for name, own in weights.items():
            key, tokens = stack.key(number, name), token_count(self.passages[first:])
            found.losses[key] = moments[name].with_rounded_inputs(losses[name], tokens)
            found.row_weights[key] = torch.cat([*own.values()]), [*map(len, own.values())]
        found.removal_losses[number] = sum(removals.values()) / (2 * token_count(self.passages))
        for n in range(count):
            del self.gradients[self._place(number + 1, n)]

    def into_the_table(self, head: _Moments) -> None:
        """A looked-up row's error counts by the gradient at the first block's input."""
        stack, found = self.stack, self.found
        ids, width = torch.cat([x.ids for x in self.passages]), matrix_of(stack.table).shape[1]
        table, output = stack.keys[stack.table], stack.keys[stack.head]
        grams, by_lookup = {output: head.gram(len(ids))}, torch.eye(width, device=stack.device)
        if self.gradients[0].shape[-1] == width:
            by_lookup = torch.zeros_like(by_lookup)
            for pulls in self.gradients:
                by_lookup.addmm_(pulls[0].T, pulls[0], alpha=1 / (2 * len(ids)))
        grams[table] = grams.get(table, 0) + by_lookup
        for key, module in {table: stack.table, output: stack.head}.items():
            matrix = matrix_of(module)
            found.table_uses[key] = uses = self._row_uses(ids, len(matrix))
            with exact_products():
                factor = factored(grams[key], damping_for(width, len(ids)))
                losses = type_losses(matrix, uses.to(matrix), factor, self.types, _SAMPLED_TOKENS)
            for kind in (x for x in self.types if x.name in losses):
                losses[kind.name] *= 1 - float(uses.topk(kind.remainder_rows(len(uses)))[0].sum())
            found.losses[key] = losses
        found.losses[output] = head.with_rounded_inputs(found.losses[output], len(ids))
        found.table_grams = {key: each.cpu() for key, each in grams.items()}

    def _row_uses(self, ids: Tensor, rows: int) -> Tensor:
        """A token counts when it is read, and when it is expected."""
        expected = self.found.probabilities
        assert expected is not None
        uses = expected + torch.bincount(ids, minlength=len(expected))[: len(expected)] / len(ids)
        places = getattr(self.stack.head, "column_of_token", torch.arange(len(uses)))
        return torch.bincount(places.cpu(), uses / 2, minlength=rows)[:rows]

    def _place(self, number: int, passage: int) -> int:
        return number * len(self.passages) + passage

    def _through(
        self, number: int, passage: int, layers: dict[str, nn.Module]
    ) -> tuple[dict[str, tuple[Tensor, Tensor]], float]:
        """Return each layer's inputs and the gradient at its outputs, and the block's worth."""
        seen, place = dict[str, tuple[Tensor, Tensor]](), self._place(number, passage)

        def keep(name: str, inputs: Tensor, output: Tensor) -> None:
            seen[name] = inputs.detach(), output.requires_grad_()

        state = self.hidden[place].detach().requires_grad_()
        with torch.enable_grad(), watching(layers, keep):
            output = self.contexts[passage].run(number, self.stack.blocks[number], state)
        gradient = self.gradients[self._place(number + 1, passage)]
        *inner, self.gradients[place] = torch.autograd.grad(
            output, [*(seen[name][1] for name in layers), state], gradient
        )
        worth = float((gradient * (output - state).detach()).sum(-1).square().sum())
        return {name: (seen[name][0], x) for name, x in zip(layers, inner, strict=True)}, worth

    @exact_products()
    def _predicted(
        self, number: int, moments: dict[str, _Moments], sampled: int, width_step: int | None
    ) -> tuple[dict[str, dict[str, float]], dict[str, Tensor]]:
        """Equalize the block's layers. Return each one's loss by type, and its columns' scales."""
        stack, found, tokens = self.stack, self.found, token_count(self.passages[:sampled])
        block, shape = stack.blocks[number], stack.shapes[number]
        links = {each.readers[0]: each for each in find_links(stack, number)}
        losses, scales, found.links[number] = {}, {}, []
        for leader in dict.fromkeys(shape.inputs.values()):
            layers = {
                name: moments[name].summary(matrix_of(block.get_submodule(name)), tokens)
                for name, first in shape.inputs.items()
                if first == leader
            }
            own = torch.ones_like(layers[leader].factor[0])
            if leader in links:
                link = balanced(block, links[leader], [*layers.values()])
                found.links[number].append(tuple(link))
                own = link.column_scales().to(own)
            for name, (matrix, rows, factor) in layers.items():
                if width_step and shape.producers and name == shape.last:
                    curve = _width_curve(matrix * rows.sqrt()[:, None], factor, width_step)
                    found.orders[number], found.width_losses[number] = curve
                equalized = matrix * own, rows, factor.div_(own[:, None])
                losses[name], scales[name] = type_losses(*equalized, self.types, _SAMPLED_ROWS), own
        return losses, scales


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
