"""Making private copies of the user's model, and listing its tensors."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from secateurs._data import trees
from secateurs._data.checksum import CHECKSUM_KEY, checksum
from secateurs._data.references import rebound_copy
from secateurs._errors import SecateursError, summarise


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside `torch.compile`, `DataParallel` and DDP."""
    while True:
        if isinstance(model, nn.DataParallel | DistributedDataParallel):
            model = model.module
        elif isinstance(inner := model._modules.get("_orig_mod"), nn.Module):
            model = inner
        else:
            return model


def own_copy(model: Any) -> nn.Module:
    """Return an independent copy in eval mode, without wrappers."""
    if not isinstance(model, nn.Module):
        raise SecateursError(f"model must be a torch.nn.Module, but got {type(model).__name__}.")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise SecateursError(
                f"'{name or 'model'}' is TorchScript, whose layers cannot be resized. "
                "Pass the Python module from which it was made."
            )
    for name, tensor in named_tensors(model).items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise SecateursError(f"'{name}' has no values yet. Load or initialise the weights.")
    try:
        duplicate = _copy(unwrapped(model), {})
    except Exception as error:
        raise SecateursError(
            f"The model cannot be copied ({summarise(error)}). "
            "Remove the attribute that copy.deepcopy(model) fails on."
        ) from error
    for module in list(duplicate.modules()):
        for name, child in module._modules.items():
            module._modules[name] = child if child is None else unwrapped(child)
    # Switching modes makes modules drop the tensors that they cached for inference.
    duplicate.train()
    duplicate.eval()
    return duplicate


def throwaway(model: nn.Module) -> nn.Module:
    """Return a cheap copy to run or to slice. Its parameters share the model's memory."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        if isinstance(parameter, nn.Parameter):  # TorchScript's are plain tensors
            memo[id(parameter)] = type(parameter).__new__(
                type(parameter), parameter.data, parameter.requires_grad
            )
    return _copy(model, memo)


def _copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    # deepcopy refuses tensors inside an autograd graph, such as the old weight_norm leaves behind.
    for module in model.modules():
        for tensor in trees.tensors(vars(module)):
            if not tensor.is_leaf:
                memo[id(tensor)] = tensor.detach().clone()
    return rebound_copy(model, memo)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers. A tied tensor appears once, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def all_names(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers under every name that they have."""
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict as it is saved: a tied tensor once, under its first key."""
    first: dict[int, tuple[str, Tensor]] = {}
    for key, entry in model.state_dict(keep_vars=True).items():
        if isinstance(entry, Tensor):
            first.setdefault(id(entry), (key, entry))
    return dict(first.values())


def weights_file(model: nn.Module) -> bytes:
    """The model's tensors in the safetensors format."""
    tensors = _savable(model)
    return save(tensors, {CHECKSUM_KEY: checksum(tensors)})


def save_weights(model: nn.Module, file: Path) -> str:
    """Write what `weights_file` returns without holding it in memory, and return its checksum."""
    tensors = _savable(model)
    file.touch()
    mode = file.stat().st_mode  # safetensors would leave the file readable only by its owner.
    try:
        save_file(tensors, file, {CHECKSUM_KEY: (digest := checksum(tensors))})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    file.chmod(mode)
    return digest


def weights_checksum(model: nn.Module) -> str:
    return checksum(_savable(model))


def _savable(model: nn.Module) -> dict[str, Tensor]:
    """Copy only the tensors that safetensors would refuse, such as two views of one storage."""
    tensors = {key: each.detach().cpu().contiguous() for key, each in stored_tensors(model).items()}
    views = Counter(each.untyped_storage().data_ptr() for each in tensors.values())
    return {
        key: each.clone() if views[each.untyped_storage().data_ptr()] > 1 else each
        for key, each in tensors.items()
    }


def require_finite_weights(model: nn.Module) -> None:
    for name, tensor in named_tensors(model).items():
        if not tensor.is_floating_point() or tensor.sum().isfinite():
            continue
        # Buffers hold infinities on purpose, in attention masks.
        if tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isinf().any()):
            raise SecateursError(
                f"The weight '{name}' holds NaN or infinite values. Load an undamaged checkpoint."
            )
