"""The arguments and the outputs of one call of the user's model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from secateurs._data import trees
from secateurs._errors import SecateursError, summarise

Forward = Callable[..., Any]


class Outputs(list[Tensor]):
    """A model's output tensors, with the keys under which it returned them."""

    names: tuple[str, ...] = ()

    @staticmethod
    def of(tree: Any) -> "Outputs":
        found = list(trees.located(tree))
        outputs = Outputs(tensor for _, tensor in found)
        outputs.names = tuple(".".join(map(str, path)) for path, _ in found)
        return outputs


@dataclass(frozen=True)
class Call:
    """The arguments of one forward pass, and the user's `forward=` function if there is one."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    forward: Forward | None = None
    is_list: bool = False  # whether its examples are a list's items, like a detector's images

    def fresh(self) -> "Call":
        """Return a copy whose tensors the model may change in place."""
        return trees.mapped(Tensor.clone, self)

    def apply(self, model: nn.Module) -> Any:
        if self.forward is None:
            return model(*self.args, **self.kwargs)
        return self.forward(model, *self.args, **self.kwargs)

    def outputs(self, model: nn.Module) -> list[Tensor]:
        with torch.no_grad():
            return Outputs.of(self.fresh().apply(model))

    @property
    def listed(self) -> Sequence[Any]:
        """The list of examples, if they come as one. It holds all the call's tensors."""
        arguments = (*self.args, *self.kwargs.values()) if self.is_list else ()
        holders = [each for each in arguments if trees.tensors(each)]
        return holders[0] if len(holders) == 1 and type(holders[0]) in (list, tuple) else ()

    @property
    def size(self) -> int:
        """The number of examples: the length of their list, or of the first tensor's first axis."""
        first = next((tensor for tensor in trees.tensors(self) if tensor.ndim), None)
        return len(self.listed) or (1 if first is None else len(first))

    def resized(self, size: int) -> "Call":
        """Return the call with `size` examples, by dropping or repeating its own."""
        return self.rows([row % self.size for row in range(size)])

    def rows(self, index: list[int]) -> "Call":
        if items := self.listed:
            chosen = (list if isinstance(items, list) else tuple)(items[n] for n in index)
            args = tuple(chosen if each is items else each for each in self.args)
            kwargs = {name: chosen if x is items else x for name, x in self.kwargs.items()}
            return replace(self, args=args, kwargs=kwargs)
        return trees.mapped(lambda t: t[index] if t.shape[:1] == (self.size,) else t, self)

    def outline(self, first_axis: int = 0) -> str:
        """Return the call's structure, types and shapes from `first_axis` on, to compare calls."""
        return repr(trees.mapped(lambda tensor: (tensor.dtype, tensor.shape[first_axis:]), self))

    def describe(self) -> str:
        def shape(tensor: Tensor) -> str:
            return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

        def argument(value: Any) -> str:
            return " ".join(map(shape, trees.tensors(value))) or type(value).__name__

        named = [f"{name}={argument(value)}" for name, value in self.kwargs.items()]
        return f"({', '.join([*map(argument, self.args), *named])})"


Predictor = Callable[[Call], list[Tensor]]  # runs a model on a call, and returns its outputs


def as_call(inputs: Any, model: nn.Module, forward: Forward | None) -> Call:
    """Convert the user's arguments to a `Call` on the model's device and in its floating type."""
    if forward is not None and not callable(forward):
        raise SecateursError(
            f"forward must be a function such as `lambda model, x: model(x)`, but got {forward!r}."
        )
    weights: list[Tensor] = [*model.parameters()] or [torch.empty(0)]
    # An ONNX file declares the order and the types of its inputs.
    as_declared = None if forward else getattr(model, "as_declared", None)
    types = {each.dtype for each in weights if each.is_floating_point() and not as_declared}

    def convert(array: Tensor | np.ndarray) -> Any:
        tensor = as_tensor(array)
        if not isinstance(tensor, Tensor):
            return tensor
        dtype = next(iter(types)) if tensor.is_floating_point() and len(types) == 1 else None
        return tensor.to(weights[0].device, dtype)

    inputs = trees.mapped(convert, inputs, Tensor | np.ndarray)
    if isinstance(inputs, Mapping):
        call = Call((), dict(inputs), forward)
    elif isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence):
        call = Call(tuple(inputs), {}, forward)
    else:
        call = Call((inputs,), {}, forward)
    return as_declared(call) if as_declared else call


def as_tensor(array: Tensor | np.ndarray) -> Any:
    """Return a detached tensor. An array of text or objects is returned as it is."""
    if isinstance(array, Tensor):
        return array.detach()
    return torch.from_numpy(array.copy()) if array.dtype.kind in "biufc" else array


def positional_parameters(model: nn.Module, forward: Forward | None) -> list[inspect.Parameter]:
    """Return the parameters that a batch's positional values fill, `*args` included."""
    if forward is None and isinstance(model.forward, torch.ScriptMethod):
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return [
            inspect.Parameter(
                f"input_{n}", kind, default=None if each.has_default_value() else empty
            )
            for n, each in enumerate(model.forward.schema.arguments[1:])
        ]
    parameters = list(inspect.signature(forward or model.forward).parameters.values())
    if forward is not None and parameters and parameters[0].kind != parameters[0].VAR_POSITIONAL:
        parameters = parameters[1:]
    return [each for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]


def rejection(call: Call, error: Exception) -> SecateursError:
    """Return the error, with advice, for inputs on which the model raised `error`."""
    if call.kwargs:
        advice = (
            "A mapping is passed as keyword arguments. If it holds more than the model takes, "
            "name the inputs and the labels with unpack=, as in unpack=('image', 'mask') or "
            "unpack=lambda batch: (inputs, labels). To pass it as one argument, put it in a tuple."
        )
    else:
        advice = (
            "Check the shapes and types, say how to read a batch with unpack=, "
            "or say how to call the model with forward=."
        )
    return SecateursError(
        f"The model rejected the inputs {call.describe()} with {summarise(error)}\n{advice}"
    )


def checked_outputs(call: Call, model: nn.Module) -> list[Tensor]:
    """Run the model on the user's inputs, and raise a clear error if they do not fit it."""
    try:
        outputs = call.outputs(model)
    except Exception as error:
        raise rejection(call, error) from error
    if not outputs:
        raise SecateursError(
            "The model returned no tensor. Say which outputs matter with forward=, "
            "as in forward=lambda model, x: model(x).logits."
        )
    # A file returns its only output as a bare tensor, but the name tells what that is.
    if len(outputs) == len(names := output_names(model)) == 1 and call.forward is None:
        return Outputs.of({names[0]: outputs[0]})
    return outputs


def output_names(model: nn.Module) -> list[str]:
    """The names that a file declares. Those of a module are known only once it has run."""
    return list(getattr(model, "output_names", None) or ())


def as_array(tensor: Tensor) -> np.ndarray:
    """Convert an input for a file. NumPy has no bfloat16, so files take float32 in its place."""
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return tensor.detach().cpu().contiguous().numpy()
