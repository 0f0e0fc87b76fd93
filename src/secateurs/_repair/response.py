"""How the operators after a layer respond to a change of its output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from secateurs._graph.trace.nodes import Node, execute
from secateurs._graph.trace.replay import Live, Program
from secateurs._graph.trace.sites import Site
from secateurs._graph.trace.tails import Tail, tail_rows


@dataclass(frozen=True)
class Response:
    """A tail turns a row of outputs into `gain * row + shift`, and then adds its skip."""

    gain: Tensor
    shift: Tensor
    activation: Node | None

    @property
    def leverage(self) -> Tensor:
        """How much the layer must move in order to move the sum by one."""
        # A channel that its norm has all but switched off should not be forced on by huge weights.
        squares = self.gain.square()
        return self.gain / (squares + 1e-2 * squares.mean()).clamp_min(1e-30)

    def visibility(self, level: Tensor, gap: Tensor) -> Tensor:
        """The share of a squared error that the activation lets through, between two levels."""
        assert self.activation is not None
        step = self.gain * gap
        (before,), (after,) = (
            execute(self.activation, lambda _, each=each: each)  # type: ignore[misc]
            for each in (level.clone(), level + step)
        )
        return after.sub_(before).div_(step).nan_to_num_(0, 0, 0).square_().clamp_(max=1)


def response_of(program: Program, site: Site, tail: Tail, live: Live) -> Response:
    like = program.tensor(site.weight, live)
    rows = torch.linspace(0, site.rows - 1, 16, device=like.device).long()

    def through(fill: float) -> Tensor:
        start = {**live, site.output: like.new_full(site.output.shape, fill)}
        return tail_rows(site, tail, program.peek([tail.end], start)[tail.end], rows)

    shift = through(0)
    # A shift that differs from row to row, such as a table of positions, is not followed.
    activation = tail.activation if (shift == shift[:, :1]).all() else None
    return Response((through(1) - shift)[:, :1], shift[:, :1], activation)
