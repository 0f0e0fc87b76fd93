"""Giving an embedder's file the outputs that sentence-transformers and plain callers look for."""

from pathlib import Path

import numpy as np
import onnx

from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter
from secateurs._runtimes.saving import Pooling

_TOKENS, _SENTENCE = "last_hidden_state", "sentence_embedding"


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
