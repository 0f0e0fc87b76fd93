"""The files by which transformers and sentence-transformers open a result's folder."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from torch import nn

from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter

CONFIG, MODULES = "config.json", "modules.json"
# transformers looks for the weights under this name, and so fails with these words in its error.
_NO_WEIGHTS = "this-model-was-cut--open-it-with-secateurs.load.safetensors"
_TOKENS, _SENTENCE = "last_hidden_state", "sentence_embedding"
_POOLING_KEYS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token"}


@dataclass(frozen=True)
class Pooling:
    """How an embedder makes one vector of its tokens."""

    mode: str  # "mean" or "cls"
    is_normalized: bool
    width: int
    max_length: int | None

    @staticmethod
    def read(
        kinds: list[str], settings: dict[str, Any], max_length: int | None
    ) -> "Pooling | None":
        """`kinds` names sentence-transformers' modules. Other chains of them are not written."""
        modes = [
            key for key, is_on in settings.items() if key.startswith("pooling_mode_") and is_on
        ]
        mode = settings.get("pooling_mode") or next(
            (x for x, key in _POOLING_KEYS.items() if modes == [key]), None
        )
        if (
            not isinstance(mode, str)
            or mode not in _POOLING_KEYS
            or kinds[1:] not in (["Pooling"], ["Pooling", "Normalize"])
        ):
            return None
        width = settings.get("word_embedding_dimension") or settings["embedding_dimension"]
        return Pooling(mode, len(kinds) == 3, width, max_length)


def pooling_of(model: Any) -> Pooling | None:
    """Return that of a `SentenceTransformer`."""
    kinds = [type(each).__name__ for each in model.children()]
    if kinds[:2] != ["Transformer", "Pooling"]:
        return None
    return Pooling.read(kinds, model[1].get_config_dict(), model.max_seq_length)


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


def add_embedder_outputs(file: Path, pooling: Pooling) -> None:
    """Add the tokens' vectors under Optimum's name, or their pooling, whichever is missing."""
    graph = (model := onnx.load(file, load_external_data=False)).graph
    outputs = {each.name: each for each in graph.output}
    if _TOKENS not in outputs and "token_embeddings" in outputs:
        graph.node.append(onnx.helper.make_node("Identity", ["token_embeddings"], [_TOKENS]))
        graph.output.add(name=_TOKENS, type=outputs["token_embeddings"].type)
    elif (
        _TOKENS in outputs
        and _SENTENCE not in outputs
        and any(x.name == "attention_mask" for x in graph.input)
    ):
        _add_pooling(graph, pooling)
    onnx.save(model, file)


def _add_pooling(graph: onnx.GraphProto, pooling: Pooling) -> None:
    write = ConstantWriter(graph, "pooling")
    if pooling.mode == "cls":
        vector = write("Gather", _TOKENS, np.int64(0), axis=1)
    else:
        mask = write("Unsqueeze", write("Cast", "attention_mask", to=onnx.TensorProto.FLOAT), [2])
        total = write("ReduceSum", write("Mul", _TOKENS, mask), [1], keepdims=0)
        vector = write(
            "Div", total, write("Max", write("ReduceSum", mask, [1], keepdims=0), np.float32(1))
        )
    write(
        *(("LpNormalization", vector) if pooling.is_normalized else ("Identity", vector)),
        output=_SENTENCE,
    )
    graph.node.extend(write.take_nodes())
    batch = graph.output[0].type.tensor_type.shape.dim[0]
    shape = batch.dim_param or batch.dim_value, pooling.width
    graph.output.append(
        onnx.helper.make_tensor_value_info(_SENTENCE, onnx.TensorProto.FLOAT, shape)
    )


def _write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
