"""Recording one real forward pass."""

import os
import sys
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.models import named_tensors, throwaway
from secateurs._graph.trace.intercept import Interceptor, is_identity
from secateurs._graph.trace.nodes import Node, Scope, Trace, Value, found, operator_name, replaced

_LIBRARY_FOLDERS = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
_OWN_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
LINEAR_OPERATORS = ("linear", "addmm")
_PLAIN = (type(None), int, float, str)
_LEAVE_TORCH = {"numpy", "tolist", "__array__", "__dlpack__"}


def record(model: nn.Module, call: Call, skip_linear: bool = False) -> Trace:
    """Record one call. With `skip_linear`, linear layers return ones, which is much quicker."""
    # Models cache tensors while they run, and those made in inference mode would break training.
    model, call = throwaway(model), call.fresh()
    recorder = _Recorder(model, skip_linear)
    inputs = [recorder.bind(tensor) for tensor in trees.tensors(call)]
    for path, module in model.named_modules():
        module.register_forward_pre_hook(partial(recorder.enter, path), with_kwargs=True)
        module.register_forward_hook(recorder.leave, always_call=True)
    with recorder.running(), _EscapeWatcher(recorder):
        output = call.apply(model)
    trace = recorder.trace
    recorder.scope.end = len(trace.nodes)
    outputs = [recorder.value_of(tensor) for tensor in trees.tensors(output)]
    return replace(
        trace,
        inputs=inputs,
        outputs=outputs,
        constants={value: tensor.clone() for value, tensor in trace.constants.items()},
        retained=recorder.survivors(),
        module_lists=[
            tuple(f"{path}.{name}".lstrip(".") for name in module._modules)
            for path, module in model.named_modules()
            if isinstance(module, nn.ModuleList | nn.ModuleDict)
        ],
    )


class _Recorder(Interceptor):
    def __init__(self, model: nn.Module, skip_linear: bool) -> None:
        super().__init__()
        self._skip_linear = skip_linear
        self._names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        # The tensor is held, so that no other object can reuse its id.
        self._known: dict[int, tuple[Value, Tensor]] = {}
        self.scope = Scope("", None, 0)
        self.trace = Trace(scopes=[self.scope])

    def note_grouped_input(self, tensor: Tensor) -> None:
        self.trace.grouped_inputs.append(self.value_of(tensor))

    def bind(self, tensor: Tensor) -> Value:
        place = (
            (tensor.storage_offset(), *tensor.stride()) if tensor.layout == torch.strided else ()
        )
        value = Value(tuple(tensor.shape), tensor.dtype, place)  # type: ignore[arg-type]
        self._known[id(tensor)] = value, tensor
        return value

    def value_of(self, tensor: Tensor) -> Value:
        if id(tensor) in self._known:
            return self._known[id(tensor)][0]
        value = self.bind(tensor)
        if id(tensor) in self._names:
            self.trace.weights[value] = self._names[id(tensor)]
            if isinstance(tensor, nn.Parameter):
                self.trace.parameters.add(value)
        else:
            self.trace.constants[value] = tensor.detach().clone()
        return value

    def seen(self, tree: Any) -> list[Value]:
        return [self._known[id(each)][0] for each in trees.tensors(tree) if id(each) in self._known]

    def survivors(self) -> set[Value]:
        """Release the tensors, and return the values that something else still holds."""
        references = [(value, weakref.ref(tensor)) for value, tensor in self._known.values()]
        self._known.clear()
        return {value for value, reference in references if reference() is not None}

    def handle(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorded_args, recorded_kwargs = replaced((args, kwargs), Tensor, self.value_of)
        result = _ones_for_linear(op, args) if self._skip_linear else None
        result = op(*args, **kwargs) if result is None else result
        if is_identity(op) and result is args[0]:
            return result
        outputs = replaced(result, Tensor, self.bind)
        nodes = self.trace.nodes
        node = Node(len(nodes), op, recorded_args, recorded_kwargs, outputs, self.scope, _source())
        nodes.append(node)
        if _decides(node):
            self.trace.decisions[node] = replaced(result, Tensor, _unless_floating)
        return result

    def enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = self.seen((args, kwargs))
        self.scope = Scope(path, self.scope, len(self.trace.nodes), inputs=inputs)
        self.trace.scopes.append(self.scope)
        given = found((args, tuple(kwargs.values())), object)
        if all(id(each) in self._known or isinstance(each, _PLAIN) for each in given):
            self.scope.arguments = replaced((args, kwargs), Tensor, self.value_of)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        assert self.scope.parent is not None
        self.scope.end, self.scope.outputs = len(self.trace.nodes), self.seen(output)
        if isinstance(output, Tensor):
            self.scope.tuple_length = 0
        elif type(output) is tuple and output and isinstance(output[0], Tensor):
            self.scope.tuple_length = len(output)
        self.scope = self.scope.parent


class _EscapeWatcher(TorchFunctionMode):
    """Notices values that leave torch, where no operator shows what happens to them."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _LEAVE_TORCH:
            escaping = self._recorder.seen(args)
            self._recorder.trace.escapes.extend([(value, _source()) for value in escaping])
        return func(*args, **(kwargs or {}))


def _ones_for_linear(op: OpOverload, args: tuple[Any, ...]) -> Tensor | None:
    if operator_name(op) not in LINEAR_OPERATORS or op._schema.is_mutable:
        return None
    x, weight = args[:2] if operator_name(op) == "linear" else (args[1], args[2].mT)
    fits = weight.ndim == 2 and x.shape[-1] == weight.shape[1] and x.dtype == weight.dtype
    return x.new_ones(*x.shape[:-1], len(weight)) if fits else None


def _is_floating(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _decides(node: Node) -> bool:
    if node.mutates or not any(_is_floating(value.dtype) for value in node.inputs):
        return False
    return not node.outputs or not all(_is_floating(value.dtype) for value in node.outputs)


def _unless_floating(tensor: Tensor) -> Tensor | None:
    return None if _is_floating(tensor.dtype) else tensor.clone()


def _source() -> str:
    """Return the model's line that runs now. A bare `Sequential` or an ONNX graph has none."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return "" if file.startswith(_OWN_FOLDER) else f"{file}:{frame.f_lineno}"
