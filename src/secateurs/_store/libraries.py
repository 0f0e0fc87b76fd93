"""The files by which transformers and sentence-transformers open a result's folder."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateurs._data.isolation import quiet, silenced
from secateurs._graph.surgery.plan import Plan, state_shapes
from secateurs._store.folder import PROCESSOR, WEIGHTS

CONFIG, MODULES = "config.json", "modules.json"
EMBEDDER_CONFIG, TOKENIZER_CONFIG = "config_sentence_transformers.json", "tokenizer_config.json"
_GENERATION_CONFIG, _ENCODER_WEIGHTS = "generation_config.json", "encoder.safetensors"
# transformers looks for the weights under this name, and so fails with these words in its error.
_NO_WEIGHTS = "this-model-was-cut--open-it-with-secateurs.load.safetensors"


def is_pipeline(model: Any) -> bool:
    """Whether it is a `SentenceTransformer`, a `CrossEncoder` or their like."""
    return any(x.__module__.startswith("sentence_transformers") for x in type(model).__mro__)


def pipeline_tokenizer(model: Any) -> Any:
    return model.tokenizer if is_pipeline(model) else None


def search_prompts(settings: Mapping[str, Any]) -> list[str] | None:
    """Return an embedder's prompts for queries and for documents, or None if it has neither."""
    named = settings.get("prompts") or {}
    default = named.get(settings.get("default_prompt_name")) or ""
    documents = filter(None, map(named.get, ("document", "passage", "corpus")))
    prompts = [named.get("query") or default, next(documents, default)]
    return prompts if any(prompts) else None


def pretrained_part(model: nn.Module) -> Any:
    """Return the Hugging Face model that this one is, or that sentence-transformers has wrapped."""
    modules = model.modules() if is_pipeline(model) else [model]
    return next(
        (
            each
            for each in modules
            if hasattr(each, "save_pretrained")
            and hasattr(vars(each).get("config"), "to_json_file")
        ),
        None,
    )


def write_library_files(
    model: Any, plan: Plan, tokenizer: Any, folder: Path, with_weights: bool
) -> None:
    """Add to the files that the folder has from the source, and replace those that are outdated."""
    inner, source_config = pretrained_part(model), read_settings(folder / CONFIG)
    weights = WEIGHTS if inner is not None and _fits_config(inner, plan) else _NO_WEIGHTS
    if inner is not None and inner is not model:
        with silenced():
            model.save(str(folder), create_model_card=False)
        # Our own weights take this file's name, and have the keys of the whole pipeline.
        if weights == WEIGHTS and with_weights:
            weights = (folder / WEIGHTS).rename(folder / _ENCODER_WEIGHTS).name
        (folder / WEIGHTS).unlink(missing_ok=True)
    has_new_tokens = any(hasattr(x, "renumbered") for cut in plan._cuts for x in cut.reductions)
    if hasattr(tokenizer, "save_pretrained"):
        _write_tokenizer(tokenizer, folder, has_new_tokens)
    if config := source_config if inner is None else _config_of(inner, source_config):
        config.pop("transformers_weights", None)
        config |= {"transformers_weights": weights} if weights != WEIGHTS else {}
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    settings = getattr(inner, "generation_config", None)
    if settings and (has_new_tokens or not (folder / _GENERATION_CONFIG).exists()):
        settings.to_json_file(folder / _GENERATION_CONFIG)


def read_settings(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _config_of(model: Any, source: dict[str, Any]) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    if source and "use_cache" in config:  # The command line turns it off for its own work.
        config["use_cache"] = source.get("use_cache", True)
    return config


def _write_tokenizer(tokenizer: Any, folder: Path, is_changed: bool) -> None:
    """`AutoTokenizer` looks in the folder itself, and the command line in the subfolder."""
    names = *getattr(tokenizer, "vocab_files_names", {}).values(), "added_tokens.json"
    for place in (folder, folder / PROCESSOR):
        for name in names if is_changed else ():
            (place / name).unlink(missing_ok=True)
        if is_changed or not (place / TOKENIZER_CONFIG).exists():
            tokenizer.save_pretrained(place)


def _fits_config(model: Any, plan: Plan) -> bool:
    """Whether the model's config builds a model that has just these tensors and outputs."""
    if any(
        cut.placeholders or cut.ranks or not all(x.fits_config for x in cut.reductions)
        for cut in plan._cuts
    ):
        return False
    if not plan.kept:
        return True
    try:
        with torch.device("meta"), quiet():
            built = type(model)(copy.deepcopy(model.config))
    except Exception:  # A model may refuse a config's sizes in any way.
        return False
    if getattr(model, "pooler", True) is None:  # An embedder may have been saved without one.
        built.pooler = None
    return state_shapes(built) == state_shapes(model)
