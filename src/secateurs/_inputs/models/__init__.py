"""A model's name on the command line, as something that runs."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from secateurs._data.isolation import seeded
from secateurs._errors import SecateursError
from secateurs._inputs.models import hubs
from secateurs._inputs.models.checkpoints import load_state, read_state
from secateurs._inputs.models.code import named_callable, running
from secateurs._inputs.models.preprocessing import (
    Preprocessing,
    same_preprocessing,
    saved_preprocessing,
    with_options,
)
from secateurs._inputs.models.signature import Runnable
from secateurs._inputs.options import ReadOptions
from secateurs._runtimes.onnxruntime.export import FILE_NAME
from secateurs._store import folder
from secateurs._store.load import load

_HUBS = {"timm": hubs.from_timm, "torchvision": hubs.from_torchvision, "hf": hubs.from_hugging_face}


@dataclass(frozen=True)
class Models:
    """Models that take the same inputs. The first is the original."""

    each: list[Runnable]
    preprocessing: Preprocessing

    @property
    def first(self) -> Runnable:
        return self.each[0]


def open_models(specs: Sequence[str], given: ReadOptions, runtime: str = "onnxruntime") -> Models:
    opened: list[Runnable] = []
    known, saved = Preprocessing(), []
    for spec in specs:
        model: Runnable
        if _is_file(spec):
            if given.weights and not opened:
                raise SecateursError(f"--weights is for the first model, but '{spec}' has its own.")
            model, own = _from_files(Path(spec), opened[0] if opened else None, runtime)
            saved.append(own)
        else:
            model, own = _build(spec, None if opened else given.weights)
            if known.kind and own.kind and not same_preprocessing(known, own):
                warnings.warn(
                    f"'{spec}' has preprocessing or classes of its own, but gets those of "
                    f"'{specs[0]}'. Its accuracy may be lower for that.",
                    stacklevel=2,
                )
            known = known if known.kind else own
        opened.append(model)
    # What was saved with a result includes the options that were given then.
    known = next((each for each in saved if each.kind or each.classes), known)
    return Models(opened, with_options(known, given))


def open_module(spec: str, given: ReadOptions) -> tuple[nn.Module, Models]:
    if _is_file(spec) and Path(spec).exists() and not (Path(spec) / "config.json").exists():
        raise SecateursError(
            f"This needs a PyTorch model, which '{spec}' alone does not give. Name the code that "
            "builds it, as in file.py:build, and pass its weights with --weights."
        )
    models = open_models([spec], given)
    assert isinstance(models.first, nn.Module)
    return models.first, models


def _is_file(spec: str) -> bool:
    return ":" not in spec or spec.lower().endswith(".onnx") or Path(spec).is_dir()


def _build(spec: str, weights: Path | None) -> hubs.HubModel:
    state = read_state(weights) if weights else None
    prefix, _, name = spec.partition(":")
    with seeded(0), running(spec):
        if prefix in _HUBS:
            model, known = _HUBS[prefix](name, state)
        else:
            build = named_callable(spec)
            model, known = build if isinstance(build, nn.Module) else build(), Preprocessing()
    if not isinstance(model, nn.Module):
        raise SecateursError(f"'{spec}' returned a {type(model).__name__}, not a torch.nn.Module.")
    if weights and state:
        load_state(model, state, weights)
    return model.eval(), known


def _from_files(
    path: Path, original: Runnable | None, runtime: str
) -> tuple[Runnable, Preprocessing]:
    path = folder.current(path)
    if path.is_file() and path.suffix.lower() == ".onnx":
        return path, saved_preprocessing(path.parent) if path.name == FILE_NAME else Preprocessing()
    if (path / folder.PLAN).is_file():
        if (path / FILE_NAME).is_file() and runtime == "onnxruntime":
            return path / FILE_NAME, saved_preprocessing(path)
        if not isinstance(original, nn.Module):
            raise SecateursError(
                f"'{path}' can run here only in PyTorch, so name its original first, as a module."
            )
        return load(path, original), saved_preprocessing(path)
    if (path / "config.json").is_file():
        raise SecateursError(f"'{path}' looks like a Hugging Face model. Write hf:{path}")
    raise SecateursError(
        f"'{path}' is not a model. Write timm:NAME, torchvision:NAME, hf:NAME_OR_FOLDER, "
        "file.py:callable or package.module:callable, or name an .onnx file or a saved folder."
    )
