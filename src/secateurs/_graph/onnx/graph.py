"""The module that runs a whole graph, and building it from a file."""

import inspect
import keyword
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import NodeProto
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.isolation import isolated
from secateurs._data.padding import close_where_read
from secateurs._errors import SecateursError, summarise
from secateurs._graph.onnx.interface import Declared, Interface
from secateurs._graph.onnx.nodes import NodeModule, as_tensor, is_sizes, layer_for, plain_attributes
from secateurs._graph.onnx.operators import OPERATORS, torch_type
from secateurs._graph.onnx.order import ExecutionOrder, Step
from secateurs._graph.onnx.protos import inputs_of
from secateurs._graph.onnx.reading import read_file
from secateurs._graph.surgery.plan import PLAN_ATTRIBUTE

_LARGEST_FOLDED = 4096  # values. A larger weight stays itself, so that a tied one is stored once.
_TRIAL_LENGTH = 32
_MAKE_ONE_SIZE = ("Unsqueeze", "Reshape", "Slice", "Shape", "Gather", "Mul")


class _Block(nn.Module):
    """Makes some steps of a graph one call of a module, which the method "tokens" can adapt."""

    def forward(self, x: Tensor, steps: Callable[[], Tensor]) -> Tensor:
        return steps()


class OnnxGraph(nn.Module):
    """Runs an ONNX graph. It returns its one output, or a dict of them by name."""

    def __init__(
        self, file: Path, interface: Interface, nodes: nn.ModuleDict, steps: Sequence[Step]
    ) -> None:
        super().__init__()
        self.nodes, self.onnx_interface, self.file = nodes, interface, file
        self.output_names = [*interface.outputs]
        self._steps = ExecutionOrder(steps, nodes, interface)
        if self._steps.last_block:
            self.last_block = _Block()
        first = interface.inputs[0].shape
        self.fixed_batch = first[0] if first and isinstance(first[0], int) else 0
        self.only_batch_size = interface.only_batch_size
        self._batching = "_in_parts"  # the method that runs a batch of another size

    @property
    def is_original(self) -> bool:
        """Whether it still stands for its file. A result's model may be cut or trained."""
        return PLAN_ATTRIBUTE not in vars(self)

    def run(self, *args: Tensor, **kwargs: Tensor) -> Any:
        inputs = self.bound(args, kwargs)
        declared = zip(inputs, self.onnx_interface.inputs, strict=True)
        inputs = [x.to(torch_type(each.dtype)) for x, each in declared]
        size = self.fixed_batch and not torch.jit.is_tracing() and len(inputs[0])
        run = getattr(self, self._batching if size and size != self.fixed_batch else "_whole")
        outputs = run(inputs)
        names = self.output_names
        return outputs[0] if len(names) == 1 else dict(zip(names, outputs, strict=True))

    def bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Put the arguments in the order of the file's inputs."""
        names = [each.name for each in self.onnx_interface.inputs]
        rest = [kwargs.get(name, kwargs.get(_identifier(name))) for name in names[len(args) :]]
        if len(args) + len(kwargs) != len(names) or any(each is None for each in rest):
            raise TypeError(f"'{self.file.name}' takes the inputs {names}")
        return [*args, *rest]

    def as_declared(self, call: Call) -> Call:
        """Return the call in the order and the types of the file's inputs, if it has them all."""
        count = len(call.args)
        try:
            keys = self.bound(call.args, {key: key for key in call.kwargs})[count:]
        except TypeError:
            return call
        given = zip(
            self.onnx_interface.inputs, (*call.args, *map(call.kwargs.get, keys)), strict=False
        )
        values = [each.converted(x) if isinstance(x, Tensor | Real) else x for each, x in given]
        return Call((*values[:count],), dict(zip(keys, values[count:], strict=True)))

    def _named(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        return {each.name: x for each, x in zip(self.onnx_interface.inputs, inputs, strict=True)}

    def _ends(self, values: dict[str, Any]) -> list[Tensor]:
        return [as_tensor(values[name]) for name in self.onnx_interface.outputs]

    def _execute(
        self, steps: Sequence[Step], values: dict[str, Any], batches: int = 1
    ) -> dict[str, Any]:
        """Run the steps on these values, in place."""
        for step in steps:
            given = [values[name] for name in step.inputs]
            if step.inner:
                found = self.last_block(*given, partial(self._inside, step, values, batches))
            elif isinstance(module := self.nodes[step.module], NodeModule):
                found = module(*given, batches=batches) if batches > 1 else module(*given)
            else:
                found = module(*map(as_tensor, given))
            results = found if len(step.outputs) > 1 else [found]
            values.update(zip(step.outputs, results, strict=True))
            for name in step.finished:
                del values[name]
        return values

    def _inside(self, block: Step, values: dict[str, Any], batches: int) -> Tensor:
        return self._execute(block.inner, values, batches)[block.outputs[0]]

    def _whole(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._ends(self._execute(self._steps.all, self._named(inputs)))

    def _stretched(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run a batch at once, by letting the shapes that were fixed for one example grow."""
        return self._ends(self._execute(self._steps.all, self._named(inputs), len(inputs[0])))

    def _prepared_apart(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run a batch at once, after making each example's masks on its own.

        An attention mask is often built with the only example's index as a constant.
        """
        examples = zip(*(x.split(1) for x in inputs), strict=True)
        parts = [self._execute(self._steps.preparation, self._named(each)) for each in examples]
        values = {
            name: torch.cat([each[name] for each in parts]) if name in self._steps.varying else x
            for name, x in parts[0].items()
        }
        values |= self._named(inputs)
        return self._ends(self._execute(self._steps.rest, values, len(parts)))

    def _in_parts(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self.only_batch_size:
            raise ValueError(f"'{self.file.name}' takes only batches of {self.only_batch_size}")
        size, each_part = len(inputs[0]), torch.arange(self.fixed_batch)
        rows = ((start + each_part) % size for start in range(0, size, self.fixed_batch))
        parts = [self._whole([x[each] for x in inputs]) for each in rows]
        return [torch.cat(column)[:size] for column in zip(*parts, strict=True)]

    def free_the_batch(self) -> None:
        """Find a way in which a file for one example runs many at once, if there is one."""
        declared = self.onnx_interface.inputs
        if self.fixed_batch != 1 or self.only_batch_size or not all(x.shape for x in declared):
            return
        inputs = [*map(_two_random_examples, declared)]
        for batching in ("_stretched", "_prepared_apart"):
            with suppress(Exception):
                pairs = zip(getattr(self, batching)(inputs), self._in_parts(inputs), strict=True)
                if all(close(a, b) for a, b in pairs):
                    self._batching = batching
                    return

    def require_faithful(self, call: Call, in_runtime: nn.Module) -> None:
        """Compare this module, while it is uncut, with ONNX Runtime's run of its file."""
        inputs = self.bound(call.args, call.kwargs)
        expected, found = (trees.tensors(each(*inputs)) for each in (in_runtime, self))
        pairs, named = zip(found, expected, strict=True), self._named(inputs)
        if not all(close_where_read(a, b, named, 3) for a, b in pairs):
            raise SecateursError(
                f"'{self.file}' gives other outputs in PyTorch than in ONNX Runtime, so it cannot "
                "be shrunk safely. Pass the module that it was exported from."
            )


def as_module(model: Any) -> Any:
    """Open the path of an ONNX file. Anything else is returned as it is."""
    if not isinstance(model, str | PathLike):
        return model
    protos, weights, interface = read_file(file := Path(model))
    with isolated():
        try:
            nodes, steps = _Builder(protos, weights, interface).built()
        except Exception as error:
            raise SecateursError(
                f"'{file}' is not a valid ONNX graph ({summarise(error)})."
            ) from error
        module = _class_for(interface)(file, interface, nodes, steps).eval()
        module.free_the_batch()
    return module


def _two_random_examples(declared: Declared) -> Tensor:
    shape = [n if isinstance(n, int) else _TRIAL_LENGTH for n in (declared.shape or ())[1:]]
    return (2 * torch.rand(2, *shape)).to(torch_type(declared.dtype))


def _identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name).strip("_")
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"n_{name}"


def _class_for(interface: Interface) -> type[OnnxGraph]:
    """Make a class whose `forward` names the file's inputs, since data is matched by name."""

    def forward(self: OnnxGraph, *args: Tensor, **kwargs: Tensor) -> Any:
        return self.run(*args, **kwargs)

    names = [_identifier(each.name) for each in interface.inputs]
    if len({*names, "self"}) <= len(names):  # two names clash
        names = [f"input_{n}" for n in range(len(names))]
    parameters = [
        inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in ("self", *names)
    ]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return type("OnnxGraph", (OnnxGraph,), {"forward": forward})


class _Builder:
    """Folds a graph's constants, and makes a module of each node that remains."""

    def __init__(
        self, nodes: list[NodeProto], weights: dict[str, np.ndarray], interface: Interface
    ) -> None:
        self._opsets, self._ends = interface.opsets, {*interface.outputs}
        self._constants = {
            name: _as_constant(torch.tensor(weights.pop(name))) for name in [*weights]
        }
        self._nodes = [each for each in nodes if not self._folds(each)]
        self._makers = {name: node for node in self._nodes for name in node.output}
        self._reads = Counter(name for node in self._nodes for name in inputs_of(node))
        self._readers = {name: node for node in self._nodes for name in node.input}

    def built(self) -> tuple[nn.ModuleDict, list[Step]]:
        modules, steps, absorbed = nn.ModuleDict(), list[Step](), set[str]()
        for node in (each for each in self._nodes if each.output[0] not in absorbed):
            module, outputs, names = self._module(node)
            absorbed.update(outputs)
            module.onnx_names = (*names,)  # type: ignore[assignment]
            stem = _identifier(node.name or node.op_type)
            name = f"{stem}_{len(modules)}" if hasattr(modules, stem) else stem
            inputs = tuple(x for x in inputs_of(node) if x and x not in self._constants)
            modules[name] = module
            steps.append(Step(name, inputs, tuple(outputs)))
        return modules, steps

    def _folds(self, node: NodeProto) -> bool:
        """Compute now what does not depend on the inputs."""
        if node.output[0] in self._ends:
            return False
        if node.op_type == "Constant":
            ((kind, value),) = plain_attributes(node).items()
            dtype = torch.float32 if "float" in kind else None
            self._constants[node.output[0]] = _as_constant(torch.as_tensor(value, dtype=dtype))
            return True
        inputs = [*filter(None, node.input)]
        is_known = node.op_type in (*OPERATORS, "Shape") and len(node.output) == 1
        if not is_known or any(name not in self._constants for name in inputs):
            return False
        if node.op_type == "Identity":
            self._constants[node.output[0]] = self._constants[node.input[0]]
            return True
        is_large = any(self._constants[name].numel() > _LARGEST_FOLDED for name in inputs)
        if is_large and node.op_type != "Shape":
            return False
        found = NodeModule(node, self._constants, self._opsets)()
        self._constants[node.output[0]] = _as_constant(as_tensor(found).detach().contiguous())
        return True

    def _module(self, node: NodeProto) -> tuple[nn.Module, list[str], list[str]]:
        """Return the module, its outputs, and the names by which `protect` finds it."""
        own = {name: self._own(name) for name in inputs_of(node) if name in self._constants}
        names, outputs = [node.name, *own], [*filter(None, node.output)]
        added = self._bias_after(node) if node.op_type == "MatMul" else None
        if added and (layer := layer_for(node, own, self._constants[added[1]])):
            return layer, [*added[0].output], [*names, added[0].name, added[1]]
        if layer := layer_for(node, own, None):
            return layer, outputs, names
        module = NodeModule(node, own, self._opsets)
        if node.op_type in ("Reshape", "Expand") and node.input[1] not in own:
            module.sizes = self._constant_entries(node.input[1])
        return module, outputs, names

    def _own(self, name: str) -> Tensor:
        """Give a node its own copy of a small constant.

        Exporters merge equal vectors, such as biases of zero, which would tie their channels.
        """
        constant = self._constants[name]
        is_large = constant.numel() > _LARGEST_FOLDED
        return constant if is_large else _as_constant(constant.data.clone())

    def _bias_after(self, node: NodeProto) -> tuple[NodeProto, str] | None:
        after = self._readers.get(product := node.output[0])
        is_private = self._reads[product] == 1 and product not in self._ends
        if after is None or after.op_type != "Add" or not is_private:
            return None
        (other,) = (each for each in after.input if each != product)
        return (after, other) if other in self._constants else None

    def _constant_entries(self, shape: str) -> list[int]:
        """Return a concatenated shape with 0 for each computed entry, or [] if it is unknown."""
        maker, entries = self._makers.get(shape), []
        for piece in maker.input if maker and maker.op_type == "Concat" else ():
            if piece in self._constants and is_sizes(self._constants[piece]):
                entries += [max(each, 0) for each in self._constants[piece].tolist()]
            elif piece in self._makers and self._makers[piece].op_type in _MAKE_ONE_SIZE:
                entries.append(0)
            else:
                return []
        return entries


def _as_constant(tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor) if tensor.is_floating_point() and tensor.numel() > 1 else tensor
