"""Wrapping an ONNX file from any tool, so that it can be called like a PyTorch module."""

import inspect
from collections.abc import Callable
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call, as_array, as_tensor
from secateurs._errors import SecateursError, summarise
from secateurs._graph.onnx.interface import Declared, only_batch_size
from secateurs._runtimes.onnxruntime.counts import onnx_counts
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.protocol import DeclaredInput, FileModule
from secateurs._runtimes.target import Target
from secateurs._runtimes.turns import Opener


class OnnxModule(FileModule):
    """Runs an ONNX file. Its outputs come in the structure of `like`, or as a tensor or a dict."""

    kind = "an ONNX file"

    def __init__(self, file: Path, target: Target, like: Any = None) -> None:
        super().__init__()
        if not file.is_file():
            raise SecateursError(f"There is no {self.kind.partition(' ')[2]} '{file}'.")
        try:
            self.session = Session(file, target)
            graph = self.session.declared_graph(file)
        except SecateursError:
            raise
        except Exception as error:
            raise SecateursError(
                f"'{file}' does not open as {self.kind} ({summarise(error)})."
            ) from error
        self.file, self.target, self.input_names = file, target, self.session.input_names
        self._like = like
        declared = [each for each in graph.input if each.name in self.input_names]
        inputs = {each.name: each.type.tensor_type for each in declared}
        self._inputs = {each.name: Declared.of(each) for each in declared}
        self.only_batch_size = only_batch_size(graph, declared)
        self.output_names = [each.name for each in graph.output]
        first = next(iter(inputs.values())).shape.dim if inputs else []
        self.batch_size = max(first[0].dim_value, 0) if first else 0
        ends = [*inputs.values(), *(each.type.tensor_type for each in graph.output)]
        batch_axes = {each.shape.dim[0].dim_param if each.shape.dim else "" for each in ends}
        has_dynamic_ranges = any(each.op_type.startswith("DynamicQuantize") for each in graph.node)
        # Only a file whose inputs and outputs all begin with one axis can be run in parts.
        self.depends_on_batch = has_dynamic_ranges and len(batch_axes) == 1 and all(batch_axes)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._returned(self._run(self.feed(args, kwargs)))

        # Batches are split into inputs and labels by the number of the model's arguments.
        kind = inspect.Parameter.POSITIONAL_ONLY
        parameters = [inspect.Parameter(f"input_{n}", kind) for n in range(len(inputs))]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward
        self.eval()

    def __deepcopy__(self, memo: Any) -> "OnnxModule":
        return self

    def counts(self, call: Call) -> dict[str, Any]:
        feed = self.fitted(self.feed(call.args, call.kwargs))
        found: dict[str, Any] = onnx_counts(self.file, {name: x.shape for name, x in feed.items()})
        return found | {"macs": found.get("macs") and round(found["macs"] / _batch_size(feed))}

    def opener(self, call: Call, may_resize: bool = True) -> Opener:
        feed = self.feed(call.args, call.kwargs)
        feed = self.fitted(feed) if may_resize else feed
        return lambda: [Session(self.file, self.target).bound(feed)]

    def returning(self, like: Any) -> "OnnxModule":
        return type(self)(self.file, self.target, like)

    def feed(self, args: Any, kwargs: dict[str, Any]) -> dict[str, np.ndarray]:
        """Match arguments to the file's inputs, by name where they have one and else in order."""
        kinds = Tensor | np.ndarray
        found = list(trees.located((args, kwargs), kinds))
        given = {str(path[-1]): array for path, array in found if path[-1] in self._inputs}
        missing = [name for name in self._inputs if name not in given]
        others = [(path, array) for path, array in found if path[-1] not in given]
        if len(others) > len(missing):
            others = [(path, array) for path, array in others if path[0] == 0]
        if missing and len(others) != len(missing):
            raise ValueError(f"'{self.file.name}' takes the inputs {list(self._inputs)}")
        given |= {name: array for name, (_, array) in zip(missing, others, strict=False)}
        return {
            name: as_array(declared.converted(as_tensor(given[name])))
            for name, declared in self._inputs.items()
        }

    def fitted(self, feed: dict[str, np.ndarray], start: int = 0) -> dict[str, np.ndarray]:
        """Take or repeat examples from `start` on, to fill the file's batch if that is fixed."""
        size = _batch_size(feed)
        if self.batch_size in (0, size):
            return feed
        rows = np.arange(start, start + self.batch_size) % size
        return {name: a[rows] if a.shape[:1] == (size,) else a for name, a in feed.items()}

    def _run(self, feed: dict[str, np.ndarray]) -> dict[str, Tensor]:
        size = _batch_size(feed)
        starts = range(0, size, self.batch_size or size)
        parts = [self.session.run(self.fitted(feed, start)) for start in starts]
        whole = self.batch_size in (0, size)
        return {
            name: torch.from_numpy(
                column[0] if whole else np.concatenate([*map(np.atleast_1d, column)])[:size]
            )
            for name, column in zip(self.output_names, zip(*parts, strict=True), strict=True)
            if isinstance(column[0], np.ndarray) and column[0].dtype.kind in "biuf"
        }

    def _returned(self, outputs: dict[str, Tensor]) -> Any:
        if outputs and len(trees.tensors(self._like)) == len(outputs):
            return trees.refilled(self._like, outputs.values())
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def inputs_of(
    file: Path, read: Callable[[Path], onnx.GraphProto], kind: str = OnnxModule.kind
) -> dict[str, DeclaredInput]:
    try:
        graph = read(file)
        weights = {each.name for each in graph.initializer}
        types = {each.name: each.type.tensor_type for each in graph.input}
        inputs = {
            name: DeclaredInput(
                [dim.dim_value if dim.dim_value > 0 else None for dim in own.shape.dim],
                onnx.helper.tensor_dtype_to_np_dtype(own.elem_type),
            )
            for name, own in types.items()
            if name not in weights
        }
    except Exception as error:
        raise SecateursError(
            f"'{file}' is not a whole {kind.partition(' ')[2]} ({summarise(error)})."
        ) from error
    if not inputs:
        raise SecateursError(f"'{file}' is not {kind} with inputs.")
    return inputs


def graph_of(file: Path) -> onnx.GraphProto:
    return onnx.load(file, "protobuf", load_external_data=False).graph


def inputs_in_words(file: Path) -> str:
    def described(name: str, declared: DeclaredInput) -> str:
        shape = ", ".join(str(each or "any") for each in declared.shape)
        name = " ".join(name.replace("`", " ").split())  # It must stay text in Markdown.
        return f"`{name}` ({declared.dtype}, [{shape}])"

    return ", ".join(starmap(described, inputs_of(file, graph_of).items()))


def _batch_size(feed: dict[str, np.ndarray]) -> int:
    return next((len(array) for array in feed.values() if array.ndim), 1)
