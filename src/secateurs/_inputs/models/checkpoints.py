"""Weights as training scripts save them. Nothing is unpickled but tensors and plain values."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from secateurs._errors import SecateursError, summarise
from secateurs._inputs.files.table import listed

StateDict = dict[str, Tensor]

_HOLDERS = ("state_dict", "model_state_dict", "model", "net", "weights")
_WRAPPERS = {"module", "_orig_mod"}


def read_state(file: Path) -> StateDict:
    content: Any
    if not file.is_file():
        raise SecateursError(f"There is no file of weights '{file}'.")
    try:
        if file.suffix.lower() == ".safetensors":
            content = load_file(file)
        else:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SecateursError(
            f"'{file}' holds more than tensors and plain values, so opening it could run code. "
            "Save the weights alone, with torch.save(model.state_dict(), file)."
        ) from error
    except Exception as error:
        raise SecateursError(f"'{file}' cannot be read ({summarise(error)}).") from error
    if isinstance(content, Mapping):
        inner = (content[key] for key in _HOLDERS if isinstance(content.get(key), Mapping))
        content = next(inner, content)
    if not isinstance(content, Mapping) or not any(map(torch.is_tensor, content.values())):
        raise SecateursError(f"'{file}' has no state dict, by itself or under {listed(_HOLDERS)}.")
    return {_bare(str(key)): value for key, value in content.items() if torch.is_tensor(value)}


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def load_state(model: nn.Module, state: StateDict, file: Path) -> None:
    own = {k: t for k, t in model.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
    wanted = set(map(_bare, own))
    # A training wrapper, such as Lightning's, holds the model under a name of its own.
    if not wanted & state.keys() and len({key.partition(".")[0] for key in state}) == 1:
        inner = {key.partition(".")[2]: value for key, value in state.items()}
        state = inner if wanted & inner.keys() else state
    found = {key: state[_bare(key)] for key in own if _bare(key) in state}
    # A tied tensor may be saved once, and older checkpoints do not count BatchNorm's batches.
    filled = {id(own[key]) for key in found}
    faults = {
        "it lacks": [k for k in own if id(own[k]) not in filled and "num_batches_tracked" not in k],
        "the model has no": [key for key in state if key not in wanted],
        "the shapes differ for": [
            f"{key} {list(saved.shape)}, not {list(own[key].shape)}"
            for key, saved in found.items()
            if not nn.parameter.is_lazy(own[key]) and saved.shape != own[key].shape
        ],
    }
    if any(faults.values()):
        reasons = "; ".join(f"{fault} {listed(keys, 3)}" for fault, keys in faults.items() if keys)
        raise SecateursError(f"'{file}' does not fit the model: {reasons}.")
    model.load_state_dict(found, strict=False)
