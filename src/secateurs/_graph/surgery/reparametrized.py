"""Weights that a module computes from other tensors: weight norm, spectral norm and the like.

It is the computed weight that is cut, so that the entries which stay keep their values. Weight
norm can express any result and is put back. The others cannot, and the result stays a plain weight.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm, SpectralNormLoadStateDictPreHook
from torch.nn.utils.weight_norm import WeightNorm


@dataclass(frozen=True)
class WeightNormSpec:
    """One weight norm of a module, with the names of its two parameters."""

    name: str
    dim: int
    hooked: bool  # made by the older `nn.utils.weight_norm`, which uses a hook

    @property
    def length(self) -> str:
        return f"{self.name}_g" if self.hooked else f"parametrizations.{self.name}.original0"

    @property
    def direction(self) -> str:
        return f"{self.name}_v" if self.hooked else f"parametrizations.{self.name}.original1"


def _parametrizations(module: nn.Module) -> Any:
    return module.parametrizations if parametrize.is_parametrized(module) else {}


def computed_names(module: nn.Module) -> list[str]:
    names = list(_parametrizations(module))
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | SpectralNorm):
            names.append(hook.name)
        elif isinstance(hook, BasePruningMethod):
            names.append(hook._tensor_name)
    return names


def weight_norms(module: nn.Module) -> list[WeightNormSpec]:
    hooks = module._forward_pre_hooks.values()
    norms = [
        WeightNormSpec(hook.name, hook.dim, True) for hook in hooks if isinstance(hook, WeightNorm)
    ]
    for name, steps in _parametrizations(module).items():
        if len(steps) == 1 and isinstance(steps[0], parametrizations._WeightNorm):
            norms.append(WeightNormSpec(name, steps[0].dim, False))
    return norms


def bake(module: nn.Module) -> None:
    """Replace every computed weight of one module by a parameter with its present value."""
    if not (names := computed_names(module)):
        return
    trainable = {name: p.requires_grad for name, p in module.named_parameters()}
    for hook in list(module._forward_pre_hooks.values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)
        elif isinstance(hook, BasePruningMethod):
            nn.utils.prune.remove(module, hook._tensor_name)
    if parametrize.is_parametrized(module):
        # remove_parametrizations edits a class that copies share with the caller's model.
        values = {name: getattr(module, name).detach().clone() for name in computed_names(module)}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module._modules["parametrizations"]
        for name, value in values.items():
            module.register_parameter(name, nn.Parameter(value))
    for name in names:
        sources = (f"{name}_", f"parametrizations.{name}.")
        flags = [flag for source, flag in trainable.items() if source.startswith(sources)]
        getattr(module, name).requires_grad_(any(flags))
    # remove_spectral_norm misses its own hook, which would then ask a state dict for old keys.
    for key, wrapper in list(module._load_state_dict_pre_hooks.items()):
        if isinstance(getattr(wrapper, "hook", None), SpectralNormLoadStateDictPreHook):
            del module._load_state_dict_pre_hooks[key]


def restore(module: nn.Module, norm: WeightNormSpec) -> None:
    """Apply a weight norm again, so that it gives the weight's present value."""
    value = getattr(module, norm.name)
    with warnings.catch_warnings(action="ignore"):
        apply = nn.utils.weight_norm if norm.hooked else parametrizations.weight_norm
        apply(module, norm.name, norm.dim)
    for name in (norm.length, norm.direction):
        module.get_parameter(name).requires_grad_(value.requires_grad)
    _set_normed(module, norm, value.detach())


def can_assign(model: nn.Module, name: str) -> bool:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    normed = [norm.name for norm in weight_norms(module)]
    return attribute in normed or attribute not in computed_names(module)


def assign(model: nn.Module, name: str, value: Tensor) -> None:
    """Give a new value to a plain weight or to one under weight norm."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if norm := next((each for each in weight_norms(module) if each.name == attribute), None):
        _set_normed(module, norm, value)
    else:
        getattr(module, attribute).data.copy_(value)


def _set_normed(module: nn.Module, norm: WeightNormSpec, value: Tensor) -> None:
    length = torch.norm_except_dim(value, 2, norm.dim)
    module.get_parameter(norm.length).data = length
    module.get_parameter(norm.direction).data = torch.where(length == 0, 1, value)
    if norm.hooked:
        setattr(module, norm.name, value.clone())
