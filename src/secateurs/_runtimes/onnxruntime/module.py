"""Wrapping an ONNX file from any tool, so that it can be called like a PyTorch module."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import as_array, as_tensor
from secateurs._errors import SecateursError, option, summarise
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.target import Target


class OnnxModule(nn.Module):
    """Runs an ONNX file. Its outputs come in the structure of `like`, or as a tensor or a dict."""

    def __init__(self, file: Path, target: Target, like: Any = None) -> None:
        super().__init__()
        if not file.is_file():
            raise SecateursError(f"There is no ONNX file '{file}'.")
        try:
            self.session = Session(file, target)
            graph = self.session.declared_graph(file)
        except SecateursError:
            raise
        except Exception as error:
            raise SecateursError(
                f"'{file}' does not open as an ONNX file ({summarise(error)})."
            ) from error
        self.file, self.target = file, target
        self._like = like
        declared = {each.name: each.type.tensor_type for each in graph.input}
        inputs = {name: declared[name] for name in self.session.input_names}
        self._types = {
            n: onnx.helper.tensor_dtype_to_np_dtype(t.elem_type) for n, t in inputs.items()
        }
        self._output_names = [each.name for each in graph.output]
        first = next(iter(inputs.values())).shape.dim if inputs else []
        self._fixed_batch = max(first[0].dim_value, 0) if first else 0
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

    def run_in_batches_of(self, size: int) -> None:
        self._fixed_batch = size

    def feed(self, args: Any, kwargs: dict[str, Any]) -> dict[str, np.ndarray]:
        """Match arguments to the file's inputs, by name where they have one and else in order."""
        kinds = Tensor | np.ndarray
        found = list(trees.located((args, kwargs), kinds))
        given = {str(path[-1]): array for path, array in found if path[-1] in self._types}
        missing = [name for name in self._types if name not in given]
        others = [(path, array) for path, array in found if path[-1] not in given]
        if len(others) > len(missing):
            others = [(path, array) for path, array in others if path[0] == 0]
        if missing and len(others) != len(missing):
            raise ValueError(f"'{self.file.name}' takes the inputs {list(self._types)}")
        given |= {name: array for name, (_, array) in zip(missing, others, strict=False)}

        def converted(name: str) -> np.ndarray:
            array = as_array(as_tensor(given[name]))
            if array.dtype.kind == "f" and self._types[name].kind in "iu" and (array % 1).any():
                raise ValueError(f"'{self.file.name}' takes whole numbers as '{name}'")
            return np.asarray(array, self._types[name], order="C")

        return {name: converted(name) for name in self._types}

    def fitted(self, feed: dict[str, np.ndarray], start: int = 0) -> dict[str, np.ndarray]:
        """Take or repeat examples from `start` on, to fill the file's batch if that is fixed."""
        size = _batch_size(feed)
        if self._fixed_batch in (0, size):
            return feed
        rows = np.arange(start, start + self._fixed_batch) % size
        return {name: a[rows] if a.shape[:1] == (size,) else a for name, a in feed.items()}

    def _run(self, feed: dict[str, np.ndarray]) -> dict[str, Tensor]:
        size = _batch_size(feed)
        starts = range(0, size, self._fixed_batch or size)
        parts = [self.session.run(self.fitted(feed, start)) for start in starts]
        whole = self._fixed_batch in (0, size)
        return {
            name: torch.from_numpy(
                column[0] if whole else np.concatenate([*map(np.atleast_1d, column)])[:size]
            )
            for name, column in zip(self._output_names, zip(*parts, strict=True), strict=True)
            if isinstance(column[0], np.ndarray) and column[0].dtype.kind in "biuf"
        }

    def _returned(self, outputs: dict[str, Tensor]) -> Any:
        if outputs and len(trees.tensors(self._like)) == len(outputs):
            return trees.refilled(self._like, outputs.values())
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def require_runtime_for(file: Path, target: Target) -> None:
    needed = "openvino" if file.suffix.lower() == ".xml" else "onnxruntime"
    if target.runtime not in (needed, "openvino"):
        raise SecateursError(
            f"'{file}' is a file, which only {option('runtime', needed)} can time."
        )


def _batch_size(feed: dict[str, np.ndarray]) -> int:
    return next((len(array) for array in feed.values() if array.ndim), 1)
