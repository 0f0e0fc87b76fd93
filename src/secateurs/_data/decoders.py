"""The parts of a Hugging Face model that generates text, and the sequences that it reads."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data.devices import CPU
from secateurs._errors import SecateursError

_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}


@dataclass(frozen=True)
class Passage:
    """One sequence of the decoder's tokens."""

    ids: Tensor
    prompt: int  # so many of the first ids make a prompt, which the model can be asked to continue
    source: Mapping[str, Tensor] = field(default_factory=dict)  # an encoder's inputs
    transcript: str | None = None  # of the recording that those hold


def token_count(passages: Iterable[Passage]) -> int:
    return sum(len(each.ids) for each in passages)


def require_generator(model: Any) -> None:
    generates = isinstance(model, nn.Module) and getattr(model, "can_generate", bool)()
    if not (generates and is_linear(model.get_output_embeddings())):
        raise SecateursError(
            "Generation is timed for Hugging Face models that generate tokens, such as those of "
            f"AutoModelForCausalLM, but this is a {type(model).__name__}. For any other model, "
            "leave out new_tokens, and use ONNX Runtime or PyTorch."
        )


def has_encoder(model: Any) -> bool:
    return bool(model.config.is_encoder_decoder)


def cache_argument(model: Any) -> str:
    """Return the name under which the model takes its KV cache, which transformers has changed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def token_table(model: Any) -> Any:
    return (model.get_decoder() if has_encoder(model) else model).get_input_embeddings()


def blocks_of(model: Any) -> dict[str, nn.Module]:
    """Return the decoder's blocks by path. They are its list of modules with the most weights."""
    decoder = model.get_decoder() if has_encoder(model) else model
    lists = (each for each in decoder.modules() if isinstance(each, nn.ModuleList))
    stack = max(lists, key=lambda x: sum(each.numel() for each in x.parameters()), default=None)
    if not stack:
        raise SecateursError(f"{type(model).__name__} has no list of blocks.")
    path = next(name for name, module in model.named_modules() if module is stack)
    return {f"{path}.{name}": block for name, block in stack.named_children()}


def is_linear(module: Any) -> bool:
    return type(module) is nn.Linear or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layers store their weights as (inputs, outputs)."""
    return type(module).__name__ == "Conv1D"


def matrix_of(module: Any) -> Tensor:
    """Return a view of the weight as (outputs, inputs), or for a table as (tokens, width)."""
    return module.weight.data.T if is_transposed(module) else module.weight.data


def weight_keys(model: Any) -> dict[nn.Module, str]:
    """Name the weight of each linear layer and token table. Tied weights get one name."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    tables = [token_table(model), model.get_input_embeddings()]
    table_weights = {id(each.weight) for each in tables}
    return {
        module: names[id(module.weight)]
        for module in model.modules()
        if is_linear(module)
        or (isinstance(module, nn.Embedding) and id(module.weight) in table_weights)
    }


def context_length(model: Any) -> int | None:
    """Return the most positions that one cache can hold.

    Past its first length, longrope rotates all positions differently, also those in the cache.
    """
    config = model.config.get_text_config(decoder=True)
    names = "max_position_embeddings", "max_target_positions", "attention_chunk_size"
    limits = [getattr(config, name, None) for name in names]
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        limits.append(rope["original_max_position_embeddings"])
    return min(filter(None, limits), default=None)


def within_window(model: Any, context: int | None) -> int | None:
    """Return as much of the context as a sliding window covers, for an attention without one."""
    window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None)
    return min(filter(None, (context, window)), default=None)


def first_token(model: Any, tokenizer: Any = None) -> int | None:
    """Return the token that starts a text. A model without one starts where another text ends."""
    given = getattr(tokenizer, "bos_token_id", None), model.generation_config.bos_token_id
    return next((x for x in (*given, *end_tokens(model, tokenizer)) if x is not None), None)


def sampling_settings(model: Any) -> dict[str, Any]:
    """Return the generation settings, with transformers' defaults if the model samples."""
    given = {k: x for k, x in model.generation_config.to_diff_dict().items() if x is not None}
    return (_SAMPLING_DEFAULTS if given.get("do_sample") else {}) | given


def end_tokens(model: Any, tokenizer: Any = None) -> list[int]:
    given = model.generation_config.eos_token_id
    ids = [*given] if isinstance(given, list | tuple) else [given]
    return [
        *dict.fromkeys(x for x in (*ids, getattr(tokenizer, "eos_token_id", None)) if x is not None)
    ]


def to_float32(tensor: Tensor, device: torch.device = CPU) -> Tensor:
    return tensor.to(device).to(torch.float32 if tensor.is_floating_point() else tensor.dtype)


@contextmanager
def in_float32(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Give a module that we own float32 weights on a device, and afterwards its own again."""
    stored = [(each, each.data) for each in (*module.parameters(), *module.buffers())]
    try:
        for tensor, data in stored:
            tensor.data = to_float32(data, device)
        yield
    finally:
        for tensor, data in stored:
            tensor.data = data
