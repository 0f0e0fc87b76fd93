"""A penalty on the norm of the outputs' Jacobian, for robustness (Co et al., 2021)."""

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from secateurs._audit.outputs.pairing import main_of
from secateurs._data import trees
from secateurs._data.calls import Call, Outputs
from secateurs._errors import SecateursError
from secateurs._train.norms import frozen_norms
from secateurs._train.state import Recipe, StepContext, TrainState

_EXAMPLES = 8  # of each batch


def squared_norm(model: nn.Module, call: Call) -> Tensor:
    """Return an unbiased estimate of the Jacobian's squared norm, averaged over the examples."""
    call = call.fresh()
    inputs = [each.requires_grad_() for each in trees.tensors(call) if each.is_floating_point()]
    if not inputs:
        raise SecateursError("it needs inputs that are floats")
    # The fused kernels of attention have no second derivative.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), frozen_norms(model):
        output, _ = main_of(Outputs.of(call.fresh().apply(model)))
        signs = torch.randn_like(output).sign()
        gradients = torch.autograd.grad(output, inputs, signs, create_graph=True, allow_unused=True)
        squares = [each.square().sum() for each in gradients if each is not None]
        return torch.stack(squares).sum() / call.size


class Jacobian(Recipe):
    def __init__(self, state: TrainState, *, weight: float = 1.0) -> None:
        """Scale the penalty so that it equals `weight` at the start of training."""
        super().__init__(state)
        first = squared_norm(state.student, state.config.data.held_out[0].call).item()
        self._weight = weight / max(first, 1e-12)

    def penalty(self, step: StepContext) -> Tensor:
        few = step.call.resized(min(_EXAMPLES, step.call.size))
        return self._weight * squared_norm(self.state.student, few)
