"""A sentence-transformers model that the command line opens as a plain encoder."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._inputs.models.preprocessing import Preprocessing
from secateurs._inputs.models.source_files import read_json
from secateurs._store.libraries import EMBEDDER_CONFIG, MODULES, search_prompts


def with_pipeline(model: nn.Module, name: str, preprocessing: Preprocessing) -> Preprocessing:
    """Make the encoder return `sentence_embedding` too, and add its prompts and its length."""
    if len(modules := read_json(name, MODULES) or ()) < 2:
        return preprocessing
    settings = read_json(name, EMBEDDER_CONFIG) or {}
    tail = [_load(name, each) for each in modules[1:]]
    unpooled = []
    if not all(getattr(each, "include_prompt", True) for each in tail):
        tokenizer = preprocessing.processor
        for prompt in filter(None, settings.get("prompts", {}).values()):
            ids = tokenizer(prompt.rstrip())["input_ids"]
            unpooled.append(ids[:-1] if ids[-1] in tokenizer.all_special_ids else ids)
    model.register_forward_hook(_Pipeline(tail, unpooled), with_kwargs=True)
    longest = (read_json(name, "sentence_bert_config.json") or {}).get("max_seq_length")
    return replace(
        preprocessing,
        max_length=longest or preprocessing.max_length,
        prompts=search_prompts(settings),
    )


def _load(name: str, module: dict[str, str]) -> nn.Module:
    if not module["type"].startswith("sentence_transformers."):
        raise SecateursError(
            f"'{name}' has the module {module['type']}, whose code is not part of "
            "sentence-transformers. Load the model yourself, and use secateurs from Python."
        )
    kind = optional("sentence_transformers.util").import_from_string(module["type"])
    return kind.load(name, subfolder=module["path"]).eval().requires_grad_(False)


@dataclass(frozen=True, eq=False)
class _Pipeline:
    """The modules after the encoder. As a hook's, their weights are neither cut nor saved again."""

    modules: list[nn.Module]
    unpooled_prompts: list[list[int]]  # the ids of the prompts that the pooling leaves out

    def __deepcopy__(self, memo: Any) -> "_Pipeline":
        return self

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any], outputs: Any) -> Any:
        given = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
        ids, tokens = given["input_ids"], outputs["last_hidden_state"]
        mask = (
            torch.ones_like(ids) if given.get("attention_mask") is None else given["attention_mask"]
        )
        pooled = mask
        for prompt in self.unpooled_prompts:
            pooled = pooled * ~_is_prompt(ids, mask, ids.new_tensor(prompt))
        features = {"input_ids": ids, "attention_mask": pooled, "token_embeddings": tokens.float()}
        for module in self.modules:
            is_elsewhere = any(x.device != tokens.device for x in module.parameters())
            features = (module.to(tokens.device) if is_elsewhere else module)(features)
        vectors = {"sentence_embedding": features["sentence_embedding"]}
        return optional("transformers.utils").ModelOutput({**outputs, **vectors})


def _is_prompt(ids: Tensor, mask: Tensor, prompt: Tensor) -> Tensor:
    """Mark the prompt's tokens in the texts that begin with it. A file is told of no prompt."""
    positions = mask.cumsum(1) - 1
    is_early = (positions < len(prompt)) & (mask != 0)
    agrees = is_early & (ids == prompt[positions.clamp(0, len(prompt) - 1)])
    return is_early & (agrees.sum(1, keepdim=True) == len(prompt))
