"""Hugging Face models, each with its own tokenizer or image processor."""

import inspect
import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._inputs.files.table import listed
from secateurs._inputs.models.checkpoints import (
    PRETRAINED_FILES,
    Checkpoint,
    load_checkpoint,
    require_fit,
)
from secateurs._inputs.models.embedders import with_pipeline
from secateurs._inputs.models.preprocessing import Preprocessing, open_processor

_MAX_TEXT_LENGTH, _WINDOW_LENGTH = 512, 256  # in tokens
# A saved config only chooses among these. The class that it names is never imported.
_HEADS = {
    "SequenceClassification": ("SEQUENCE_CLASSIFICATION", "text"),
    "TokenClassification": ("TOKEN_CLASSIFICATION", "tokens"),
    "QuestionAnswering": ("QUESTION_ANSWERING", "question_answering"),
    "CausalLM": ("CAUSAL_LM", "language_model"),
    "MaskedLM": ("MASKED_LM", "text_without_labels"),
    "ImageClassification": ("IMAGE_CLASSIFICATION", "image"),
    "SemanticSegmentation": ("SEMANTIC_SEGMENTATION", "image_without_labels"),
    "ObjectDetection": ("OBJECT_DETECTION", "detection"),
    "CTC": ("CTC", "speech"),
    "SpeechSeq2Seq": ("SPEECH_SEQ_2_SEQ", "speech"),
}
_GENERATING_HEADS = {"Seq2SeqLM": ("SEQ_TO_SEQ_CAUSAL_LM", "text_without_labels")}
# For these, an encoder-decoder model makes its decoder's inputs itself, or the data holds them.
_WITH_DECODER_INPUTS = "text", "question_answering", "detection", "speech"
_LOAD_OPTIONS = {"dtype": torch.float32, "weights_only": True, "output_loading_info": True}


def from_hugging_face(
    name: str, checkpoint: Checkpoint | None, generates: bool = False
) -> tuple[nn.Module, Preprocessing]:
    """Load a model in float32. One that generates keeps its dtype, to stay memory-mapped."""
    transformers = optional("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _read_config(name, checkpoint)
    auto_name, kind = _find_head(config, generates)
    auto = getattr(transformers, auto_name)
    options = _LOAD_OPTIONS | ({"dtype": "auto"} if generates else {})
    model = (
        _load_own(auto, config, checkpoint) if checkpoint else _load(auto, config, name, options)
    )
    if hasattr(model.config, "use_cache") and not generates:
        model.config.use_cache = False  # after its generation settings have been made from it

    takes_text = model.main_input_name == "input_ids"
    kind = kind or ("text_without_labels" if takes_text else "image_without_labels")
    classes = [str(label) for _, label in sorted(config.id2label.items())]
    is_named = not all(re.fullmatch(r"LABEL_\d+", label) for label in classes)
    processor = open_processor(name, takes_text, kind == "speech")
    preprocessing = Preprocessing(kind, classes if is_named else None, processor=processor)
    if takes_text:
        preprocessing = _with_token_settings(preprocessing, model)
    if takes_text and auto_name == "AutoModel":
        preprocessing = with_pipeline(model, name, preprocessing)
    return model, preprocessing


def _read_config(name: str, checkpoint: Checkpoint | None) -> Any:
    """Prefer the config that `save_pretrained` wrote beside the weights: it has their head."""
    source = name
    if checkpoint and checkpoint.file.name in PRETRAINED_FILES:
        beside = checkpoint.file.with_name("config.json")
        if beside.is_file() and b'"model_type"' in beside.read_bytes():
            source = str(beside.parent)
    return optional("transformers").AutoConfig.from_pretrained(source, trust_remote_code=False)


def _find_head(config: Any, generates: bool) -> tuple[str, str | None]:
    """Return the name of the Auto class that builds the model, and its `Preprocessing.kind`."""
    names = optional("transformers.models.auto.modeling_auto")
    saved_as = set(config.architectures or ())
    choices = [
        (f"AutoModelFor{head}", getattr(names, f"MODEL_FOR_{table}_MAPPING_NAMES"), kind)
        for head, (table, kind) in (_HEADS | _GENERATING_HEADS if generates else _HEADS).items()
    ]
    for auto, by_type, kind in [*choices, ("AutoModel", names.MODEL_MAPPING_NAMES, None)]:
        classes = by_type.get(config.model_type, ())
        fits = saved_as & ({classes} if isinstance(classes, str) else set(classes))
        if fits and (generates or kind in _WITH_DECODER_INPUTS or not config.is_encoder_decoder):
            return auto, kind
    raise SecateursError(
        f"The model was saved as {listed(saved_as) or 'no class'}, but hf: takes models for "
        f"{', '.join(_HEADS)} and embeddings, and encoder-decoder models that write text only with "
        "--new-tokens. Build it in a file.py, or use secateurs from Python."
    )


def _load(auto: Any, config: Any, name: str, options: dict[str, Any]) -> Any:
    model, info = auto.from_pretrained(name, config=config, trust_remote_code=False, **options)
    if missing := _drop_unsaved_pooler(model, info):
        raise SecateursError(f"'{name}' has no weights for {listed(missing, 4)}.")
    return model


def _load_own(auto: Any, config: Any, checkpoint: Checkpoint) -> Any:
    """Load the user's weights through transformers, which renames tensors when it saves them."""
    with torch.device("meta"):
        model_class = type(auto.from_config(config, trust_remote_code=False))
    model, info = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(checkpoint.state),
        ignore_mismatched_sizes=True,
        **_LOAD_OPTIONS,
    )
    unexpected = sorted(info["unexpected_keys"])
    if 2 * len(unexpected) > len(checkpoint.state):  # the keys may have a wrapper's prefix
        load_checkpoint(model, checkpoint)
    else:
        missing = _drop_unsaved_pooler(model, info)
        require_fit(checkpoint.file, missing, unexpected, sorted(info["mismatched_keys"]))
    return model


def _drop_unsaved_pooler(model: Any, info: dict[str, Any]) -> list[str]:
    """Remove the pooler of an embedding model that was saved without one.

    Return the keys that are missing after that.
    """
    # Speech models use `masked_spec_embed` only in training, and are often saved without it.
    missing = sorted(key for key in info["missing_keys"] if not key.endswith("masked_spec_embed"))
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None
        return []
    return missing


def _with_token_settings(preprocessing: Preprocessing, model: Any) -> Preprocessing:
    tokenizer, config = preprocessing.processor, model.config.get_text_config()
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise SecateursError(
            "The model has no tokenizer. Save one beside it, with save_pretrained."
        )
    is_language_model = preprocessing.kind == "language_model"
    if not is_language_model:
        _share_pad_token(tokenizer, config)
    positions = getattr(config, "max_position_embeddings", None) or math.inf
    default = _WINDOW_LENGTH if is_language_model else _MAX_TEXT_LENGTH
    accepted = inspect.signature(model.forward).parameters
    inputs = [name for name in tokenizer.model_input_names if name in accepted]
    return replace(
        preprocessing,
        max_length=int(min(default, tokenizer.model_max_length, positions)),
        token_inputs=["input_ids"] if is_language_model else inputs,
    )


def _share_pad_token(tokenizer: Any, config: Any) -> None:
    """Give the tokenizer and the config the same pad token.

    A decoder that classifies finds the last real token of each text by the config's.
    """
    rows = min(len(tokenizer), getattr(config, "vocab_size", len(tokenizer)))
    in_config = getattr(config, "pad_token_id", None)
    choices = tokenizer.pad_token_id, in_config, tokenizer.eos_token_id, tokenizer.unk_token_id
    pad_id = next((n for n in choices if isinstance(n, int) and 0 <= n < rows), None)
    if pad_id is None:
        raise SecateursError(
            "The tokenizer has no token to pad with. Set its pad_token, and save it again."
        )
    if tokenizer.pad_token_id != pad_id:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    config.pad_token_id = pad_id
