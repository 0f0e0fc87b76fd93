"""Preparing a model and a call for export: on the CPU, and in float32 if they are 16-bit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.models import named_tensors, throwaway
from secateurs._graph.onnx.interface import Interface
from secateurs._graph.surgery.apply import plain
from secateurs._runtimes.onnxruntime.interface import interface_of
from secateurs._runtimes.onnxruntime.names import input_and_output_names

_HALF = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class ExportSource:
    """What an exporter is given, and what its file is compared with."""

    model: nn.Module
    call: Call
    others: tuple[Call, ...]  # from the data, with the same arguments in other shapes
    input_names: list[str]
    output_names: list[str]
    notes: tuple[str, ...] = ()
    interface: Interface | None = None  # of the ONNX file that the model came from


def on_cpu(model: nn.Module, call: Call, others: tuple[Call, ...]) -> ExportSource:
    model = _converted(plain(model).eval(), Tensor.cpu)
    call, others = trees.mapped(Tensor.cpu, (call, others))
    others = tuple(each for each in others if _structure(each) == _structure(call))
    if interface := interface_of(model, call):
        inputs, outputs = [each.name for each in interface.inputs], [*interface.outputs]
        return ExportSource(model, call, others, inputs, outputs, interface=interface)
    with torch.no_grad():
        output = call.fresh().apply(throwaway(model))
    return ExportSource(model, call, others, *input_and_output_names(model, call, output))


def half_types(source: ExportSource) -> set[torch.dtype]:
    tensors = [*named_tensors(source.model).values(), *trees.tensors(source.call)]
    return {tensor.dtype for tensor in tensors}.intersection(_HALF)


def in_float32(source: ExportSource) -> ExportSource:
    """Return a source that computes in float32, since CPUs have few 16-bit kernels.

    Inputs and outputs in float16 keep their type. Those in bfloat16, which NumPy lacks, do not.
    """
    types = [_file_type(each.dtype) for each in source.call.outputs(throwaway(source.model))]

    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        call = trees.mapped(_widened, Call(args, kwargs, source.call.forward))
        with _Float32Casts():
            outputs = trees.tensors(call.apply(model))
        return [each.to(dtype) for each, dtype in zip(outputs, types, strict=True)]

    def for_file(call: Call) -> Call:
        return replace(trees.mapped(lambda t: t.to(_file_type(t.dtype)), call), forward=forward)

    if torch.bfloat16 in half_types(source):
        note = "The model is in bfloat16. model.onnx holds it in float32, inputs and outputs too."
    else:
        note = "The model is in float16. model.onnx takes the same inputs, but computes in float32."
    return replace(
        source,
        model=_converted(throwaway(source.model), _widened),
        call=for_file(source.call),
        others=tuple(map(for_file, source.others)),
        notes=(note,),
    )


def _structure(call: Call) -> str:
    return repr(trees.mapped(lambda tensor: (tensor.dtype, tensor.ndim), (call.args, call.kwargs)))


def _file_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bfloat16 else dtype


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF else tensor


def _converted(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """Convert a model in place, with the plain tensor attributes that `Module.to` leaves out."""
    model._apply(convert)
    for module in model.modules():
        for name, value in vars(module).items():
            if any(convert(tensor) is not tensor for tensor in trees.tensors(value)):
                vars(module)[name] = trees.mapped(convert, value)
    return model


class _Float32Casts(TorchFunctionMode):
    """Gives float32 where the model's code asks for a 16-bit type by name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value

        func = Tensor.float if func in (Tensor.half, Tensor.bfloat16) else func
        return func(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})
