"""A subclass of `nn.MultiheadAttention` whose heads need not add up to the model's width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secateurs._graph.surgery.placeholders import Placeholder


class NarrowAttention(nn.MultiheadAttention):
    """Attention with the built-in class's arguments and state dict, at any inner width."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        batched = query.ndim == 3
        q, k, v = (self._heads(each, batched) for each in self._project(query, key, value))
        mask = None
        if attn_mask is not None:
            mask = _additive(attn_mask, q)
            if mask.ndim == 3:
                mask = mask.unflatten(0, (q.shape[0], self.num_heads))
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q)[..., None, None, :]
            mask = padding if mask is None else mask + padding

        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = q @ k.mT * self.head_dim**-0.5
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            causal = is_causal and mask is None
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)

        output = self.out_proj(mixed.transpose(1, 2).flatten(2))
        if not batched:
            return output[0], weights
        return (output if self.batch_first else output.transpose(0, 1)), weights

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        if self.in_proj_weight is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif inputs[0] is inputs[1] is inputs[2]:
            return list(F.linear(inputs[0], self.in_proj_weight, self.in_proj_bias).chunk(3, -1))
        else:
            weights = list(self.in_proj_weight.chunk(3))
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [F.linear(*each) for each in zip(inputs, weights, biases, strict=True)]

    def _heads(self, x: Tensor, batched: bool) -> Tensor:
        if not batched:
            x = x[None]
        elif not self.batch_first:
            x = x.transpose(0, 1)
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, float("-inf"))


def can_be_narrowed(module: nn.Module) -> bool:
    return (
        type(module) is nn.MultiheadAttention and module.bias_k is None and not module.add_zero_attn
    )


def narrow(module: nn.Module) -> None:
    module.__class__ = NarrowAttention
    # nn.TransformerEncoderLayer reads this to choose a fused kernel that needs square weights.
    module._qkv_same_embed_dim = False  # type: ignore[assignment]


def update_attention_sizes(module: nn.MultiheadAttention) -> None:
    """Correct the sizes after a cut, and change the class if the built-in one cannot hold them."""
    packed = module.in_proj_weight
    weights = [module.q_proj_weight, module.k_proj_weight, module.v_proj_weight]
    module.embed_dim, module.kdim, module.vdim = (
        (weight if packed is None else packed).shape[1] for weight in weights
    )
    outer, inner = module.out_proj.weight.shape
    module.num_heads = inner // module.head_dim
    if can_be_narrowed(module) and not outer == inner == module.embed_dim:
        narrow(module)


def keep_off_fused_path(model: nn.Module) -> None:
    """Turn off the fused kernels of torch's encoders where their layers have changed."""

    def holds(module: nn.Module, *kinds: type) -> bool:
        return any(isinstance(inner, kinds) for inner in module.modules())

    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and holds(
            module, NarrowAttention, Placeholder
        ):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer) and holds(module, Placeholder):
            module.activation_relu_or_gelu = 0
