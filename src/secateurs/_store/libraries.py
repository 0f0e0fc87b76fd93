"""The files by which transformers and sentence-transformers open a result's folder."""

import copy
import json
from pathlib import Path
from typing import Any

from torch import nn

from secateurs._runtimes.saving import Pooling

CONFIG, MODULES = "config.json", "modules.json"
# transformers looks for the weights under this name, and so fails with these words in its error.
_NO_WEIGHTS = "this-model-was-cut--open-it-with-secateurs.load.safetensors"
_POOLING_KEYS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token"}


def read_pooling(
    kinds: list[str], settings: dict[str, Any], max_length: int | None
) -> Pooling | None:
    """`kinds` names sentence-transformers' modules. Other chains of them are not written."""
    modes = [key for key, is_on in settings.items() if key.startswith("pooling_mode_") and is_on]
    named = (x for x, key in _POOLING_KEYS.items() if modes == [key])
    mode = settings.get("pooling_mode") or next(named, None)
    if mode not in [*_POOLING_KEYS] or kinds[1:] not in (["Pooling"], ["Pooling", "Normalize"]):
        return None
    width = settings.get("word_embedding_dimension") or settings["embedding_dimension"]
    return Pooling(str(mode), len(kinds) == 3, width, max_length)


def pooling_of(model: Any) -> Pooling | None:
    """Return that of a `SentenceTransformer`."""
    kinds = [type(each).__name__ for each in model.children()]
    if kinds[:2] != ["Transformer", "Pooling"]:
        return None
    return read_pooling(kinds, model[1].get_config_dict(), model.max_seq_length)


def pretrained_part(model: nn.Module) -> Any:
    """Return the Hugging Face model that this one is, or that sentence-transformers has wrapped."""
    is_wrapper = type(model).__module__.startswith("sentence_transformers")
    modules = model.modules() if is_wrapper else [model]
    return next(
        (
            each
            for each in modules
            if hasattr(each, "save_pretrained")
            and hasattr(vars(each).get("config"), "to_json_file")
        ),
        None,
    )


def write_config(model: nn.Module, folder: Path, describes_the_weights: bool) -> None:
    if (inner := pretrained_part(model)) is None:
        return
    config = copy.deepcopy(inner.config)
    config.architectures = [type(inner).__name__]
    content = json.loads(config.to_json_string())
    if not (describes_the_weights and inner is model):
        content["transformers_weights"] = _NO_WEIGHTS
    _write_json(folder / CONFIG, content)


def write_pooling(pooling: Pooling, folder: Path) -> None:
    """The format is the one that every version of sentence-transformers reads."""
    kinds = ["Transformer", "Pooling", *["Normalize"] * pooling.is_normalized]
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}" if n else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(kinds)
    ]
    _write_json(folder / MODULES, modules)
    _write_json(folder / "sentence_bert_config.json", {"max_seq_length": pooling.max_length})
    (folder / "1_Pooling").mkdir()
    modes = {key: mode == pooling.mode for mode, key in _POOLING_KEYS.items()}
    _write_json(folder / "1_Pooling" / CONFIG, {"word_embedding_dimension": pooling.width, **modes})


def _write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
