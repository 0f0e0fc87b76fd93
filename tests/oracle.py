"""The masked original, built from `Plan.kept` alone and with none of the library's code.

Removed entries of every parameter become zero, which silences a channel at each of its readers.
A norm that mixes channels is run on the kept ones only.
"""

import copy
import dataclasses
from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.utils import parametrize


def leaves(tree):
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif dataclasses.is_dataclass(tree):
        tree = list(vars(tree).values())
    return (
        [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, tuple | list) else []
    )


def run(model, inputs):
    if isinstance(inputs, dict):
        return leaves(model(**inputs))
    return leaves(model(*inputs) if isinstance(inputs, tuple) else model(inputs))


def doubled(tree):
    if dataclasses.is_dataclass(tree):
        return type(tree)(**doubled(vars(tree)))
    if isinstance(tree, dict):
        return {key: doubled(value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(map(doubled, tree))
    return tree.double() if torch.is_tensor(tree) and tree.is_floating_point() else tree


def masked(original, plan):
    model = copy.deepcopy(original).double().eval()
    for path, module in list(model.named_modules()):
        prefix = f"{path}." if path else ""
        if parametrize.is_parametrized(module):
            # The computed weight is the one that keeps its values.
            for name, steps in module.parametrizations.items():
                axes = plan.kept.get(f"{prefix}parametrizations.{name}.original1", {})
                steps.append(_Mask(_mask(getattr(module, name), axes)))
            own = {"bias": module.bias} if getattr(module, "bias", None) is not None else {}
        else:
            own = {} if "parametrizations" in path else dict(module.named_parameters(recurse=False))
        cuts = {name: plan.kept[prefix + name] for name in own if prefix + name in plan.kept}
        if cuts and _mixes_channels(module):
            module.forward = _on_kept_channels(module, cuts)
            # Any hook keeps torch's transformer layers from going round their norms' `forward`.
            module.register_forward_pre_hook(lambda *_: None)
        elif _mixes_channels(module) and not own and hasattr(module, "normalized_shape"):
            module.forward = _on_live_channels(module)
        elif type(module).__name__ == "SpatialAttention":
            module.register_forward_pre_hook(lambda _, args: args[0][:, _live(args[0], 1)])
        for name, axes in cuts.items():
            own[name].data = own[name].data * _mask(own[name], axes)
        if "StdConv" in type(module).__name__ and 1 in cuts.get("weight", {}):
            _standardise_kept_weights(module, cuts["weight"][1])
    return model


class _Mask(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, weight):
        return weight * self.mask


def _mask(tensor, axes):
    mask = torch.ones_like(tensor)
    for axis, kept in axes.items():
        removed = sorted(set(range(tensor.shape[axis])) - set(kept))
        mask.index_fill_(axis, torch.tensor(removed), 0)
    return mask.detach()


def _mixes_channels(module):
    names = " ".join(each.__name__ for each in type(module).__mro__)
    return any(
        kind in names
        for kind in ("LayerNorm", "RMSNorm", "RmsNorm", "GroupNorm", "ResponseNorm", "ChannelMean")
    )


def _on_kept_channels(norm, cuts):
    (kept,) = cuts["weight"].values()
    kept, small = torch.tensor(kept), copy.deepcopy(norm)
    for name in cuts:
        setattr(small, name, nn.Parameter(getattr(norm, name)[kept]))
    small.normalized_shape = (len(kept),)
    if isinstance(norm, nn.GroupNorm) and norm.num_groups == norm.num_channels:
        small.num_groups = len(kept)
    if "ChannelMean" in type(norm).__name__:
        return lambda x: small(x[:, kept])
    channels_first = isinstance(norm, nn.GroupNorm) or type(norm).__name__.endswith("2d")
    axis = 1 if channels_first or getattr(norm, "channel_dim", None) == 1 else -1
    return lambda x: torch.zeros_like(x).index_copy(axis, kept, small(x.index_select(axis, kept)))


def _live(x, axis):
    return x.movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0]


def _on_live_channels(norm):
    """A norm without weights is not in the plan. Its removed channels are those that are zero."""
    small = copy.deepcopy(norm)

    def forward(x):
        kept = _live(x, -1)
        small.normalized_shape = (len(kept),)
        return torch.zeros_like(x).index_copy(-1, kept, small(x[..., kept]))

    return forward


def _standardise_kept_weights(conv, kept):
    """Removed weights that equal the mean come out as zero, and only dilute the variance."""
    weight, share = conv.weight.data, len(kept) / conv.weight.shape[1]
    weight += (1 - _mask(weight, {1: kept})) * weight[:, kept].mean((1, 2, 3), keepdim=True)
    conv.eps *= share
    bias = 0 if conv.bias is None else conv.bias[:, None, None]
    conv.register_forward_hook(lambda _, args, output: (output - bias) * share**0.5 + bias)


def gap(original, result, inputs):
    """The largest difference from the masked original in float64, relative to the output's size."""
    inputs = doubled(inputs)
    with torch.no_grad():
        expected = run(masked(original, result.plan), inputs)
        actual = run(copy.deepcopy(result.model).double().eval(), inputs)
    assert [each.shape for each in actual] == [each.shape for each in expected]
    pairs = [(a.double(), e.double()) for a, e in zip(actual, expected, strict=True) if e.numel()]
    return max(((a - e).abs().max() / e.abs().max().clamp_min(1e-30)).item() for a, e in pairs)
