"""Converting a module with LiteRT's own converter, to a float file that a phone runs well."""

import re
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from packaging.requirements import Requirement
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.distributions import unvalidated
from secateurs._data.isolation import freeing_copies, silenced
from secateurs._data.models import throwaway
from secateurs._data.padding import attention_mask
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, summarise
from secateurs._extras import how_to_install, optional
from secateurs._runtimes.litert.graph import read_graph, with_new
from secateurs._runtimes.litert.layout import METADATA, Layout, is_map
from secateurs._runtimes.litert.rewrites import rewrite
from secateurs._runtimes.litert.session import FILE_NAME, LiteRtSession, schema
from secateurs._runtimes.litert.writing import GraphFile
from secateurs._runtimes.onnxruntime.check import matches_example
from secateurs._runtimes.onnxruntime.export import Export
from secateurs._runtimes.onnxruntime.exporters import write_captured
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.onnxruntime.source import ExportSource, half_types, in_float32, on_cpu
from secateurs._runtimes.protocol import ExportError
from secateurs._runtimes.target import Target

_LIBRARIES = re.compile(r"[/\\](torch|litert_torch|jax|secateurs)[/\\]|contextlib|^<")


@dataclass(frozen=True)
class Converted(Export):
    @property
    def file(self) -> Path:
        return self.folder.path / FILE_NAME


def new_file() -> Converted:
    return Converted(Scratch(), (), write_captured)


def converter() -> Any:
    with suppress(PackageNotFoundError):
        for needed in map(Requirement, requires("litert-torch") or ()):
            if needed.name == "torch" and not needed.specifier.contains(version("torch"), True):
                raise SecateursError(
                    f"LiteRT's converter needs {needed}, but this is torch {version('torch')}. "
                    f"Give it an environment of its own. {how_to_install('litert')}"
                )
    with silenced():
        return optional("litert_torch")


def fixed_call(model: nn.Module, calls: Sequence[Call]) -> Call:
    """Return the first call, with its texts padded to the longest of all."""
    masks = [*map(attention_mask, calls)]
    if masks[0] is None or masks[0].ndim != 2:
        return calls[0]
    return _padded(model, calls[0], max(each.shape[-1] for each in masks if each is not None))


def _padded(model: nn.Module, call: Call, length: int) -> Call:
    padding, tensors = _padding(model, call), trees.tensors(call)
    for place, value in padding.items():
        tensors[place] = F.pad(tensors[place], (0, length - tensors[place].shape[1]), value=value)
    return trees.refilled(call, tensors)


def _padding(model: nn.Module, call: Call) -> dict[int, int]:
    """Return the value that fills each tensor of tokens, by its place in the call."""
    if (mask := attention_mask(call)) is None or mask.ndim != 2:
        return {}
    token = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
    return {
        place: token if path[-1] == "input_ids" else 0
        for place, (path, tensor) in enumerate(trees.located(call))
        if tensor.shape == mask.shape
    }


def convert(model: nn.Module, call: Call) -> Converted:
    """Write and check a file for the shapes of this call, or raise `ExportError`."""
    library, converted = converter(), new_file()
    with freeing_copies(model), silenced(), unvalidated():
        source = on_cpu(model, call, ())
        source = in_float32(source) if half_types(source) else source
        flat = _Flat(source, layout := _layout_of(source))
        try:
            content = library.convert(flat.eval(), flat.example()).model_content()
            converted.file.write_bytes(_finished(content, source, layout))
            session = Session(converted.file, Target(runtime="litert"))
            is_right = all(matches_example(each, session) for each in _checked(source, layout))
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise ExportError(
                f"The model does not convert to LiteRT ({summarise(error)}){_users_line(error)}. "
                "Rewrite that step with other operators, or leave it out with forward=."
            ) from error
    if not is_right:
        raise ExportError(
            "The model converts to LiteRT, but the file's outputs differ from its own."
        )
    return converted


def notes_on(file: Path) -> list[str]:
    session, notes = LiteRtSession(file, 1), []
    if name := next(iter(session.layout.padding), None):
        length = session.file_inputs[name]["shape"][1]
        notes.append(
            f"{FILE_NAME} takes texts that are padded to {length} tokens, which holds any in the "
            "data, and is timed at that length. Longer ones must be truncated."
        )
    counts = Counter(session.operators())
    partitions = counts.pop("DELEGATE", 0)
    if counts:
        names = ", ".join(f"{name} ({count})" for name, count in sorted(counts.items()))
        notes.append(
            f"XNNPACK runs {FILE_NAME} in {partitions} partition{'s' * (partitions != 1)}. It does "
            f"not take these operators, which run in slower kernels: {names}."
        )
    return notes


class _Flat(nn.Module):
    """The model as a function from the file's inputs to its outputs."""

    def __init__(self, source: ExportSource, layout: Layout) -> None:
        super().__init__()
        self.model, self._source, self._last = source.model, source, layout.channels_last

    def example(self) -> tuple[Tensor, ...]:
        tensors = self._moved(self._source.input_names, trees.tensors(self._source.call), 1, -1)
        return tuple(each.clone(memory_format=torch.contiguous_format) for each in tensors)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        source = self._source
        call = trees.refilled(source.call, self._moved(source.input_names, tensors, -1, 1))
        return self._moved(source.output_names, trees.tensors(call.apply(self.model)), 1, -1)

    def _moved(
        self, names: list[str], tensors: Sequence[Tensor], old: int, new: int
    ) -> tuple[Tensor, ...]:
        pairs = zip(names, tensors, strict=True)
        return tuple(x.movedim(old, new) if name in self._last else x for name, x in pairs)


def _layout_of(source: ExportSource) -> Layout:
    model, call = throwaway(source.model), source.call
    inputs = dict(zip(source.input_names, trees.tensors(call), strict=True))
    outputs = dict(zip(source.output_names, call.outputs(model), strict=True))
    images = {
        name: x.shape
        for name, x in inputs.items()
        if x.ndim == 4 and x.is_floating_point() and x.shape[1] <= x.shape[3]
    }
    maps = [name for name, x in outputs.items() if x.ndim == 4 and is_map(x.shape[2:], images, 2)]
    padding = {source.input_names[n]: value for n, value in _padding(model, call).items()}
    per_token = []
    if padding:
        others = _shorter(source, [*padding]).outputs(model)
        pairs = zip(outputs.items(), others, strict=True)
        per_token = [name for (name, x), other in pairs if x.shape != other.shape]
    return Layout([*images, *maps], padding, per_token)


def _shorter(source: ExportSource, padded: Sequence[str]) -> Call:
    pairs = zip(source.input_names, trees.tensors(source.call), strict=True)
    halves = (x[:, : (x.shape[1] + 1) // 2] if name in padded else x for name, x in pairs)
    return trees.refilled(source.call, halves)


def _checked(source: ExportSource, layout: Layout) -> list[ExportSource]:
    """A shorter text shows whether padding changes the outputs."""
    shorter = [replace(source, call=_shorter(source, [*layout.padding]))] if layout.padding else []
    return [source, *shorter]


def _finished(content: bytes, source: ExportSource, layout: Layout) -> bytes:
    """Give the inputs and outputs the module's names and order, and rewrite slow operators."""
    model, file = read_graph(content)
    signature, main = file.model.signatureDefs[0], file.model.subgraphs[0]
    for side, names in (("inputs", source.input_names), ("outputs", source.output_names)):
        entries = sorted(getattr(signature, side), key=lambda x: int(x.name.rpartition(b"_")[2]))
        values = dict(zip(getattr(main, side), ends := getattr(model.graph, side), strict=True))
        ends.clear()
        ends.extend(values[each.tensorIndex] for each in entries)
        named = zip(entries, names, strict=True)
        setattr(signature, side, [with_new(each, name=name.encode()) for each, name in named])
    rewrite(model, file)
    written = GraphFile(model.graph, file)
    entry = with_new(schema().MetadataT(), name=METADATA, buffer=written.buffer(layout.to_bytes()))
    written.model.metadata = [*(file.model.metadata or ()), entry]
    return written.to_bytes()


def _users_line(error: BaseException) -> str:
    """The converter quotes the lines that made a node, and a failed trace has them as its own."""
    places = re.findall(r'File "(.+?)", line (\d+)', "".join(traceback.format_exception(error)))
    own = [f"{Path(file).name}:{line}" for file, line in places if not _LIBRARIES.search(file)]
    return f", at {own[-1]}" if own else ""
