"""Reading weights as training scripts save them. Only tensors and plain values are unpickled."""

import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from secateurs._errors import SecateursError, summarise
from secateurs._inputs.files.table import listed

StateDict = dict[str, Tensor]

# The file that names all the weights, in a folder that `save_pretrained` wrote.
PRETRAINED_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net", "weights")
_WRAPPER_NAMES = {"module", "_orig_mod"}  # of DataParallel and torch.compile


@dataclass(frozen=True)
class Checkpoint:
    file: Path
    state: StateDict


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a file of weights, or a folder that `save_pretrained` wrote."""
    file = next((path / name for name in PRETRAINED_FILES if (path / name).is_file()), path)
    if not file.is_file():
        raise SecateursError(f"There is no file of weights '{file}'.")
    try:
        content = _read_shards(file) if file.name.endswith(".index.json") else _read_file(file)
    except pickle.UnpicklingError as error:
        raise SecateursError(
            f"'{file}' holds more than tensors and plain values, so opening it could run code. "
            "Save the weights alone, with torch.save(model.state_dict(), file)."
        ) from error
    except Exception as error:
        raise SecateursError(f"'{file}' cannot be read ({summarise(error)}).") from error
    if isinstance(content, Mapping):
        inner = (content[key] for key in _STATE_DICT_KEYS if isinstance(content.get(key), Mapping))
        content = next(inner, content)
    if not isinstance(content, Mapping) or not any(map(torch.is_tensor, content.values())):
        raise SecateursError(
            f"'{file}' has no state dict, by itself or under {listed(_STATE_DICT_KEYS)}."
        )
    state = {_bare_key(str(key)): value for key, value in content.items() if torch.is_tensor(value)}
    return Checkpoint(file, state)


def _read_file(file: Path) -> Any:
    if file.suffix.lower() == ".safetensors":
        return load_file(file)
    return torch.load(file, map_location="cpu", weights_only=True)


def _read_shards(index: Path) -> StateDict:
    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return {k: v for shard in shards for k, v in _read_file(index.with_name(shard)).items()}


def _bare_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def state_for(model: nn.Module, checkpoint: Checkpoint) -> StateDict:
    """Return the state dict without the prefix of a training wrapper, such as Lightning's."""
    state, wanted = checkpoint.state, set(map(_bare_key, model.state_dict()))
    if wanted & state.keys() or len({key.partition(".")[0] for key in state}) > 1:
        return state
    inner = {key.partition(".")[2]: value for key, value in state.items()}
    return inner if wanted & inner.keys() else state


def load_checkpoint(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load the weights into the model, or say which tensors do not fit."""
    own = {k: t for k, t in model.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
    state, wanted = state_for(model, checkpoint), set(map(_bare_key, own))
    found = {key: state[_bare_key(key)] for key in own if _bare_key(key) in state}
    # A tied tensor may be saved once, and older checkpoints do not count BatchNorm's batches.
    filled = {id(own[key]) for key in found}
    require_fit(
        checkpoint.file,
        missing=[k for k in own if id(own[k]) not in filled and "num_batches_tracked" not in k],
        unexpected=[key for key in state if key not in wanted],
        mismatched=[
            (key, saved.shape, own[key].shape)
            for key, saved in found.items()
            if not nn.parameter.is_lazy(own[key]) and saved.shape != own[key].shape
        ],
    )
    model.load_state_dict(found, strict=False)


def require_fit(
    file: Path,
    missing: list[str],
    unexpected: list[str],
    mismatched: list[tuple[str, torch.Size, torch.Size]],
) -> None:
    """Raise an error that lists these keys, if any. `mismatched` has the saved shape first."""
    faults = {
        "it lacks": missing,
        "the model has no": unexpected,
        "the shapes differ for": [
            f"{k} {list(saved)}, not {list(own)}" for k, saved, own in mismatched
        ],
    }
    if reasons := [f"{fault} {listed(keys, 3)}" for fault, keys in faults.items() if keys]:
        raise SecateursError(f"'{file}' does not fit the model: {'; '.join(reasons)}.")
