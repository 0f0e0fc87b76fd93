"""The parts of a Hugging Face model that generates text, and the sequences that it reads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._errors import SecateursError


@dataclass(frozen=True)
class Passage:
    """One sequence of the decoder's tokens."""

    ids: Tensor
    prompt: int  # so many of the first ids make a prompt, which the model can be asked to continue
    source: Mapping[str, Tensor] = field(default_factory=dict)  # an encoder's inputs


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
    """The most positions for which attention covers the whole sequence."""
    config = model.config.get_text_config(decoder=True)
    names = "max_position_embeddings", "max_target_positions", "sliding_window"
    return min(filter(None, (getattr(config, name, None) for name in names)), default=None)


def end_tokens(model: Any, tokenizer: Any = None) -> list[int]:
    given = model.generation_config.eos_token_id
    ids = [*given] if isinstance(given, list | tuple) else [given]
    return [
        *dict.fromkeys(x for x in (*ids, getattr(tokenizer, "eos_token_id", None)) if x is not None)
    ]


def to_float32(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)


@contextmanager
def in_float32(module: nn.Module) -> Iterator[None]:
    """Give a module that we own float32 weights on the CPU, and afterwards its own again."""
    stored = [(each, each.data) for each in (*module.parameters(), *module.buffers())]
    try:
        for tensor, data in stored:
            tensor.data = to_float32(data)
        yield
    finally:
        for tensor, data in stored:
            tensor.data = data
