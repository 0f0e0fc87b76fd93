"""Putting an exported file into a result's folder, with the README's lines that run it."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from torch import nn

from secateurs._runtimes.onnxruntime.export import FILE_NAME, Export
from secateurs._runtimes.onnxruntime.module import graph_of, inputs_in_words
from secateurs._runtimes.onnxruntime.save_options import with_save_options
from secateurs._runtimes.saving import Saved, SaveOptions, Usage, copy_files

_RUN = """import onnxruntime

session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
outputs = session.run(None, inputs)"""
_NO_CACHE = (
    "model.onnx is one forward pass, and takes no cache of earlier tokens. To generate with a "
    "cache, load the weights in PyTorch, or shrink for a target with new_tokens."
)


def deploy(
    model: nn.Module, exported: Export, notes: list[str], folder: Path, options: SaveOptions
) -> Saved:
    files = (exported := with_save_options(exported, options)).files
    copy_files(files, folder)
    if (folder / "modules.json").exists():
        _add_optimums_name(folder / FILE_NAME)
    if getattr(model, "can_generate", bool)() and not options.call:
        notes = [*notes, _NO_CACHE]
    size = sum((folder / each.name).stat().st_size for each in files)
    return saved_call(folder / FILE_NAME, size, _RUN, "onnxruntime", [*notes, *exported.notes])


def saved_call(file: Path, size: int, code: str, package: str, notes: Sequence[str]) -> Saved:
    """Describe files that take the inputs and give the outputs of this ONNX file."""
    words = f"With NumPy arrays by name as `inputs`, which are {inputs_in_words(file)}:"
    graph = graph_of(file)
    inputs, outputs = ([each.name for each in ends] for ends in (graph.input, graph.output))
    return Saved(size, [Usage(words, code, (package,))], notes, inputs, outputs)


def _add_optimums_name(file: Path) -> None:
    """sentence-transformers' ONNX back end looks for the tokens' vectors under another name."""
    graph = (model := onnx.load(file, load_external_data=False)).graph
    outputs, own, wanted = (
        {x.name: x for x in graph.output},
        "token_embeddings",
        "last_hidden_state",
    )
    if own in outputs and wanted not in outputs:
        graph.node.append(onnx.helper.make_node("Identity", [own], [wanted]))
        graph.output.add(name=wanted, type=outputs[own].type)
        onnx.save(model, file)
