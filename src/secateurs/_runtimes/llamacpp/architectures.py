"""GGUF's names, layouts and settings for the Llama family and GPT-2."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data.decoders import (
    blocks_of,
    context_length,
    is_linear,
    sampling_settings,
    within_window,
)
from secateurs._errors import SecateursError
from secateurs._extras import optional

_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gpt2": "gpt2",
}
_UNEVEN = "deci"  # It is "llama" with a width and a number of heads for each block.
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {name: name for name in ("top_p", "min_p")}
_USE_ONNX = "Use ONNX Runtime with new_tokens instead."


@dataclass(frozen=True)
class FileTensor:
    name: str
    module: nn.Module | None  # whose weight it is, if that is a matrix
    values: Tensor
    rows: Tensor | slice  # in the file's order


def architecture_of(model: Any) -> str:
    """Return GGUF's name for the model as it is cut, or refuse it."""
    config = model.config
    if (name := _ARCHITECTURES.get(config.model_type)) is None:
        raise SecateursError(
            f"GGUF is written for the model types {', '.join(_ARCHITECTURES)}, but this one is "
            f"'{config.model_type}'. Shrink its 16-bit GGUF file instead, which works for any "
            "architecture. llama.cpp's convert_hf_to_gguf.py writes one."
        )
    widths, hidden = _widths(model), model.get_input_embeddings().weight.shape[1]
    is_even, has_all_heads = len({*widths}) == 1, widths[0][0] * _head_size(config) == hidden
    if name == "qwen2" and not (is_even and has_all_heads):
        name = "llama"  # It takes Qwen2's biases, and any number of heads.
    is_even = is_even and all(widths[0]) and (has_all_heads or name != "gpt2")
    if not (is_even or name == "llama") or not all(each[2] for each in widths):
        raise SecateursError(
            "GGUF cannot hold the way in which this model was cut. Only a Llama, a Mistral or a "
            "Qwen2 may have uneven widths, a GPT-2 needs all its heads, and each block needs its "
            "feed-forward layers, which may not be factored. Start from the uncut model."
        )
    return name if is_even else _UNEVEN


def holds_uneven_widths(model: Any) -> bool:
    return architecture_of(model) in ("llama", _UNEVEN)


def _blocks(model: Any) -> dict[str, Any]:
    """A removed block has no weights, and is left out of the file."""
    return {path: block for path, block in blocks_of(model).items() if [*block.parameters()]}


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _widths(model: Any) -> list[tuple[int, int, int]]:
    """Return each block's heads, key heads and feed-forward width."""
    size = _head_size(model.config)

    def rows(block: nn.Module, path: str, axis: int = 0) -> int:
        weight = dict(block.named_parameters()).get(f"{path}.weight")
        return 0 if weight is None else weight.shape[axis]

    def widths(block: nn.Module) -> tuple[int, int, int]:
        if model.config.model_type == "gpt2":
            heads = rows(block, "attn.c_proj") // size
            return heads, heads, rows(block, "mlp.c_proj")
        queries, keys = (rows(block, f"self_attn.{each}_proj") // size for each in "qk")
        return queries, keys, rows(block, "mlp.up_proj")

    return [*map(widths, _blocks(model).values())]


def add_settings(writer: Any, model: Any) -> None:
    config, name, widths = model.config, architecture_of(model), _widths(model)
    heads, key_heads, inner = map(list, zip(*widths, strict=True)) if name == _UNEVEN else widths[0]
    table = model.get_input_embeddings().weight
    writer.add_block_count(len(widths))
    writer.add_context_length(within_window(model, context_length(model)))
    writer.add_vocab_size(table.shape[0])
    writer.add_embedding_length(table.shape[1])
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    if name == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_size(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def sampling_of(model: Any) -> dict[str, Any]:
    """Return the sampling settings that the model has, under GGUF's names."""
    given = sampling_settings(model)
    given |= {"temperature": 0} if given.get("do_sample") is False else {}
    settings = {own: float(given[name]) for name, own in _SAMPLING.items() if name in given}
    return settings | ({"top_k": int(given["top_k"])} if "top_k" in given else {})


def tensors_of(model: Any) -> Iterator[FileTensor]:
    gguf, name, blocks = optional("gguf"), architecture_of(model), _blocks(model)
    kind = next(each for each, own in gguf.MODEL_ARCH_NAMES.items() if own == name)
    names = gguf.get_tensor_name_map(kind, len(blocks))
    places = {path: f"{path.rpartition('.')[0]}.{number}" for number, path in enumerate(blocks)}
    for key, values in model.named_parameters():
        path, _, part = key.rpartition(".")
        block = next((each for each in blocks if key.startswith(f"{each}.")), "")
        own = names.get_name(places.get(block, "") + path.removeprefix(block))
        if own is None:
            raise SecateursError(
                f"GGUF's '{name}' has no place for the weight '{key}'. {_USE_ONNX}"
            )
        if own.endswith("attn_norm") and _has_no_attention(blocks[block], name):
            continue
        module = model.get_submodule(path)
        is_matrix = part == "weight" and (is_linear(module) or own == "token_embd")
        is_interleaved = name in ("llama", _UNEVEN) and own.endswith(("attn_q", "attn_k"))
        order = (
            _interleaved(len(values), _head_size(model.config)) if is_interleaved else slice(None)
        )
        yield FileTensor(f"{own}.{part}", module if is_matrix else None, values.data, order)
    if name != "gpt2" and (factors := _rotary_factors(model.config, name)) is not None:
        yield FileTensor("rope_freqs.weight", None, factors, slice(None))


def _has_no_attention(block: Any, name: str) -> bool:
    return name == _UNEVEN and not [*block.self_attn.parameters()]


def _interleaved(rows: int, head_size: int) -> Tensor:
    """These architectures rotate neighbouring rows, where transformers pairs a head's halves."""
    return torch.arange(rows).view(-1, 2, head_size // 2).transpose(1, 2).flatten()


def _rotary_factors(config: Any, name: str) -> Tensor | None:
    """Return by how much each rotary frequency is lowered, if the model scales them."""
    if (kind := config.rope_parameters.get("rope_type", "default")) == "default":
        return None
    if kind not in ("llama3", "linear") or name not in ("llama", _UNEVEN):
        raise SecateursError(f"GGUF is not written with the rotary scaling '{kind}'. {_USE_ONNX}")
    scaled, _ = optional("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS[kind](
        config, "cpu"
    )
    exponents = torch.arange(len(scaled)) / len(scaled)
    return config.rope_parameters["rope_theta"] ** -exponents / scaled
