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
    """The operators after a layer: `gain * output + shift`, any skip, and any activation."""

    gain: Tensor
    shift: Tensor
    activation: Node | None

    @property
    def inverse_gain(self) -> Tensor:
        """The change of the layer's output that changes the residual sum by one."""
        # The damping keeps a channel with almost no gain from getting huge weights.
        squares = self.gain.square()
        return self.gain / (squares + 1e-2 * squares.mean()).clamp_min(1e-30)

    def transmission(self, preactivation: Tensor, error: Tensor) -> Tensor:
        """Return the share of each squared error that passes through the activation."""
        assert self.activation is not None
        step = self.gain * error
        (before,), (after,) = (
            execute(self.activation, lambda _, each=each: each)  # type: ignore[misc]
            for each in (preactivation.clone(), preactivation + step)
        )
        return after.sub_(before).div_(step).nan_to_num_(0, 0, 0).square_().clamp_(max=1)


def response_of(program: Program, site: Site, tail: Tail, live: Live) -> Response:
    """Find the gain and the shift by running the operators on outputs of zeros and of ones."""
    like = program.tensor(site.weight, live)
    rows = torch.linspace(0, site.rows - 1, 16, device=like.device).long()

    def through(fill: float) -> Tensor:
        start = {**live, site.output: like.new_full(site.output.shape, fill)}
        return tail_rows(site, tail, program.peek([tail.end], start)[tail.end], rows)

    shift = through(0)
    # A shift that differs from row to row, such as a table of positions, cannot be modelled.
    activation = tail.activation if (shift == shift[:, :1]).all() else None
    return Response((through(1) - shift)[:, :1], shift[:, :1], activation)
