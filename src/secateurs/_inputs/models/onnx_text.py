"""ONNX files that read text: finding one on Hugging Face, and giving it a tokenizer."""

from pathlib import Path

import onnx

from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._inputs.files.table import listed
from secateurs._inputs.models.checkpoints import PRETRAINED_FILES
from secateurs._inputs.models.code import loading_errors
from secateurs._inputs.models.preprocessing import Preprocessing, open_processor
from secateurs._inputs.models.signature import Runnable
from secateurs._runtimes.registry import declared_inputs

_PLACES = ("onnx/model.onnx", "model.onnx")
_LONGEST = 512


def onnx_only_file(name: str) -> Path | None:
    """Return the ONNX file of a repository or a folder that has no weights for PyTorch."""
    hub = optional("transformers.utils")

    def find(file: str) -> str | None:
        try:
            return hub.cached_file(name, file)
        except OSError:
            return None

    if any(map(find, PRETRAINED_FILES)):
        return None
    found = next(filter(None, map(find, _PLACES)), None)
    return Path(found) if found else None


def for_onnx_text(model: Runnable, tokenizer_name: str) -> Preprocessing:
    if not isinstance(model, Path):
        raise SecateursError(
            "--tokenizer is for an ONNX file. A model named with hf: brings its own."
        )
    with loading_errors(tokenizer_name):
        tokenizer = open_processor(tokenizer_name, takes_text=True)
    inputs = declared_inputs(model)
    names: list[str] = [
        name for name in ("input_ids", "attention_mask", "token_type_ids") if name in inputs
    ]
    if len(names) < len(inputs):
        raise SecateursError(
            f"A tokenizer cannot give all the inputs of '{model}', which are {listed(inputs)}."
        )
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    output = onnx.load(model, load_external_data=False).graph.output[0]
    by_rank = {2: "text", 3: "tokens"} if output.name == "logits" else {}
    by_rank = {2: "question_answering"} if output.name == "start_logits" else by_rank
    kind = by_rank.get(len(output.type.tensor_type.shape.dim), "text_without_labels")
    longest = int(min(_LONGEST, tokenizer.model_max_length))
    return Preprocessing(kind, max_length=longest, token_inputs=names, processor=tokenizer)
