"""Opening the models that the command line names, with their preprocessing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from secateurs._data.heap import without_collection
from secateurs._data.isolation import seeded
from secateurs._errors import SecateursError
from secateurs._graph.onnx.graph import as_module
from secateurs._inputs.models.checkpoints import load_checkpoint, read_checkpoint
from secateurs._inputs.models.code import loading_errors, named_callable
from secateurs._inputs.models.hugging_face import from_hugging_face
from secateurs._inputs.models.onnx_text import for_onnx_text, onnx_only_file
from secateurs._inputs.models.preprocessing import (
    Preprocessing,
    saved_preprocessing,
    with_options,
)
from secateurs._inputs.models.signature import Runnable
from secateurs._inputs.models.vision_hubs import from_timm, from_torchvision
from secateurs._inputs.options import ReadOptions
from secateurs._runtimes.registry import deployed_file, file_names, generating_target
from secateurs._store import folder
from secateurs._store.file_list import listed_files
from secateurs._store.load import load

_FILES = tuple(Path(names[0]).suffix for names in file_names())
_HUBS = {"timm": from_timm, "torchvision": from_torchvision, "hf": from_hugging_face}


@dataclass(frozen=True)
class Models:
    """Models that do the same job. The first is the original."""

    each: list[Runnable]
    preprocessing: Preprocessing  # for inputs that all of them get
    own: Sequence[Preprocessing] = ()  # what each has brought, which may be nothing

    @property
    def first(self) -> Runnable:
        return self.each[0]


@without_collection()
def open_models(specs: Sequence[str], options: ReadOptions, runtime: str = "onnxruntime") -> Models:
    """Open hub models, callables, ONNX files and saved results. `--weights` is for the first."""
    opened: list[Runnable] = []
    brought, saved = [], []
    for spec in specs:
        model: Runnable
        if _is_file(spec):
            if options.weights and not opened:
                raise SecateursError(f"--weights is for the first model, but '{spec}' has its own.")
            model, own = _from_files(Path(spec), opened[0] if opened else None, runtime)
            saved.append(own)
        else:
            model, own = _build(spec, None if opened else options.weights, options.generates)
        opened.append(model)
        brought.append(own)
    # A saved result's preprocessing comes first, since it includes the options given to shrink.
    preprocessing = next((x for x in (*saved, *brought) if x != Preprocessing()), Preprocessing())
    if options.tokenizer:
        preprocessing = brought[0] = for_onnx_text(opened[0], options.tokenizer)
    return Models(opened, with_options(preprocessing, options), brought)


def open_module(spec: str, options: ReadOptions) -> tuple[nn.Module, Models]:
    """Open one model as a PyTorch module. An ONNX file becomes one."""
    is_onnx = spec.lower().endswith(".onnx")
    if _is_file(spec) and Path(spec).exists() and not (is_onnx or _is_pretrained(Path(spec))):
        raise SecateursError(
            f"This needs a PyTorch model, which '{spec}' alone does not give. Name the code that "
            "builds it, as in file.py:build, and pass its weights with --weights."
        )
    models = open_models([spec], options)
    module = as_module(models.first)
    return module, replace(models, each=[module])


def names_a_generator(spec: str) -> bool:
    """Whether it is a GGUF file or a cached decoder, or a saved folder that holds one."""
    file = deployed_file(path) if (path := Path(spec)).is_dir() else path
    return _is_file(spec) and generating_target([file], None) is not None


def _is_pretrained(path: Path) -> bool:
    return (path / "config.json").exists() and not folder.is_result(path)


def _is_file(spec: str) -> bool:
    return ":" not in spec or spec.lower().endswith(_FILES) or Path(spec).is_dir()


def _build(spec: str, weights: Path | None, generates: bool) -> tuple[Runnable, Preprocessing]:
    checkpoint = read_checkpoint(weights) if weights else None
    prefix, _, name = spec.partition(":")
    with seeded(0), loading_errors(spec):
        if prefix == "hf" and not checkpoint and (file := onnx_only_file(name)):
            return file, for_onnx_text(file, name)
        if prefix == "hf":
            model, preprocessing = from_hugging_face(name, checkpoint, generates)
        elif prefix in _HUBS:
            model, preprocessing = _HUBS[prefix](name, checkpoint)
        else:
            build = named_callable(spec)
            model = build if isinstance(build, nn.Module) else build()
            preprocessing = Preprocessing()
    if not isinstance(model, nn.Module):
        raise SecateursError(f"'{spec}' returned a {type(model).__name__}, not a torch.nn.Module.")
    if checkpoint and prefix not in _HUBS:
        load_checkpoint(model, checkpoint)
    return model.eval(), preprocessing


def _lost_deployed_file(result: Path) -> str | None:
    """The float weights must not be judged in place of a file that was deleted."""
    return next((names[0] for names in file_names() if names[0] in listed_files(result)), None)


def _from_files(
    path: Path, original: Runnable | None, runtime: str
) -> tuple[Runnable, Preprocessing]:
    path = folder.current(path)
    if path.is_file() and path.suffix.lower() in _FILES:
        is_ours = any(path.name == names[0] for names in file_names())
        return path, saved_preprocessing(path.parent) if is_ours else Preprocessing()
    if (path / folder.PLAN).is_file():
        if runtime != "torch" and (file := deployed_file(path)):
            return file, saved_preprocessing(path)
        if runtime != "torch" and (lost := _lost_deployed_file(path)):
            raise SecateursError(f"'{path}' was saved with {lost}, which is missing.")
        if not isinstance(original, nn.Module):
            raise SecateursError(
                f"'{path}' has to be loaded into its original, so name that PyTorch model first."
            )
        return load(path, original), saved_preprocessing(path)
    if (path / "config.json").is_file():
        raise SecateursError(f"'{path}' looks like a Hugging Face model. Write hf:{path}")
    if path.suffix.lower() in _FILES and not path.exists():
        raise SecateursError(f"There is no file '{path}'.")
    fault = f"'{path}' is not a model" if path.exists() else f"There is no file or folder '{path}'"
    raise SecateursError(
        f"{fault}. Write timm:NAME, torchvision:NAME, hf:NAME_OR_FOLDER, "
        "file.py:callable or package.module:callable, or name an .onnx file, a .gguf file or "
        "a saved folder."
    )
