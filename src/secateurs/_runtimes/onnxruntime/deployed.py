"""Putting an exported file into a result's folder, with the README's lines that run it."""

from pathlib import Path

from torch import nn

from secateurs._runtimes.onnxruntime.export import FILE_NAME, Export
from secateurs._runtimes.onnxruntime.module import inputs_in_words
from secateurs._runtimes.onnxruntime.pooling import add_embedder_outputs
from secateurs._runtimes.onnxruntime.save_options import with_save_options
from secateurs._runtimes.saving import Saved, SaveOptions, Usage, copy_files

_RUN = """import onnxruntime

session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
outputs = session.run(None, inputs)"""
_ENCODE = """from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer(folder, backend="onnx").encode(texts)"""
_NO_CACHE = (
    "model.onnx is one forward pass, and takes no cache of earlier tokens. To generate with a "
    "cache, load the weights in PyTorch, or shrink for a target with new_tokens."
)


def deploy(
    model: nn.Module, exported: Export, notes: list[str], folder: Path, options: SaveOptions
) -> Saved:
    files = (exported := with_save_options(exported, options)).files
    copy_files(files, folder)
    inputs = inputs_in_words(folder / FILE_NAME)
    usage = [Usage(f"With NumPy arrays by name as `inputs`, which are {inputs}:", _RUN)]
    if options.pooling:
        add_embedder_outputs(folder / FILE_NAME, options.pooling)
        usage.append(Usage("With a list of `texts`:", _ENCODE))
    if getattr(model, "can_generate", bool)() and not options.call:
        notes = [*notes, _NO_CACHE]
    size = sum((folder / each.name).stat().st_size for each in files)
    return Saved(size, usage, [*notes, *exported.notes])
