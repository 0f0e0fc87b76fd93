"""Models of timm, torchvision and Hugging Face, each with its own preprocessing."""

import inspect
import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from secateurs._errors import SecateursError
from secateurs._inputs.extras import optional
from secateurs._inputs.files.table import listed
from secateurs._inputs.models.checkpoints import StateDict
from secateurs._inputs.models.preprocessing import ImageTransform, Preprocessing, open_processor

HubModel = tuple[nn.Module, Preprocessing]

_LONGEST_TEXT, _WINDOW = 512, 256
# A saved config only chooses among these. The class that it names is never imported.
_HEADS = {
    "SequenceClassification": ("SEQUENCE_CLASSIFICATION", "text"),
    "TokenClassification": ("TOKEN_CLASSIFICATION", "tokens"),
    "CausalLM": ("CAUSAL_LM", "language_model"),
    "MaskedLM": ("MASKED_LM", "text_without_labels"),
    "ImageClassification": ("IMAGE_CLASSIFICATION", "image"),
    "SemanticSegmentation": ("SEMANTIC_SEGMENTATION", "image_without_labels"),
}


def from_timm(name: str, state: StateDict | None) -> HubModel:
    timm, data = optional("timm"), optional("timm.data")
    model = timm.create_model(name, pretrained=state is None)
    head = model.pretrained_cfg.get("classifier")
    weight = (state or {}).get(f"{head if isinstance(head, str) else (head or [''])[0]}.weight")
    if weight is not None and len(weight) != model.num_classes:
        model = timm.create_model(name, num_classes=len(weight))

    config = data.resolve_model_data_config(model)
    channels, *size = config["input_size"]
    resize = [math.floor(side / config["crop_pct"]) for side in size]
    keeps_ratio = config["crop_mode"] != "squash" and size[0] == size[1]
    mean, std = list(config["mean"]), list(config["std"])
    image = ImageTransform(
        resize[:1] if keeps_ratio else resize, size, config["interpolation"], mean, std, channels
    )
    classes = model.pretrained_cfg.get("label_names")
    if not classes and (subset := data.infer_imagenet_subset(model)):
        classes = data.ImageNetInfo(subset).label_descriptions()
    is_named = classes and len(classes) == model.num_classes
    kind = "image" if model.num_classes else "image_without_labels"
    return model, Preprocessing(kind, classes if is_named else None, image)


def from_torchvision(name: str, state: StateDict | None) -> HubModel:
    models = optional("torchvision.models")
    name, _, tag = name.partition(".")
    if name not in models.list_models(models):
        raise SecateursError(
            f"torchvision has no image classifier '{name}'. Build other models in a file.py."
        )
    weights = models.get_model_weights(name)[tag.upper() or "DEFAULT"]
    classes = weights.meta["categories"]
    if state is None:
        model = models.get_model(name, weights=weights)
    else:
        model = models.get_model(name)
        head = [key for key, module in model.named_modules() if hasattr(module, "weight")][-1]
        if (count := len(state.get(f"{head}.weight", classes))) != len(classes):
            model, classes = models.get_model(name, num_classes=count), None
    preset = weights.transforms()
    sizes = list(preset.resize_size), [preset.crop_size[0], preset.crop_size[-1]]
    image = ImageTransform(*sizes, preset.interpolation.value, [*preset.mean], [*preset.std], 3)
    return model, Preprocessing("image", classes, image)


def from_hugging_face(name: str, state: StateDict | None) -> HubModel:
    transformers = optional("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    auto, kind = _head(config)
    options = {"trust_remote_code": False, "dtype": torch.float32}
    if state is None:
        model, found = getattr(transformers, auto).from_pretrained(
            name, config=config, weights_only=True, output_loading_info=True, **options
        )
        # A model for embeddings is often saved without its pooler, and then returns none.
        missing = sorted(found["missing_keys"])
        if missing and all(key.startswith("pooler.") for key in missing):
            model.pooler = None
        elif missing:
            raise SecateursError(f"'{name}' has no weights for {listed(missing, 4)}.")
    else:
        model = getattr(transformers, auto).from_config(config, **options)

    of_text = model.main_input_name == "input_ids"
    kind = kind or ("text_without_labels" if of_text else "image_without_labels")
    classes = [str(label) for _, label in sorted(config.id2label.items())]
    is_named = not all(re.fullmatch(r"LABEL_\d+", label) for label in classes)
    known = Preprocessing(kind, classes if is_named else None, None)
    known = replace(known, processor=open_processor(name, of_text))
    return model, _with_tokenizer(known, model) if of_text else known


def _head(config: Any) -> tuple[str, str | None]:
    names = optional("transformers.models.auto.modeling_auto")
    saved_as = set(config.architectures or ())
    choices = [
        (f"AutoModelFor{head}", getattr(names, f"MODEL_FOR_{table}_MAPPING_NAMES"), kind)
        for head, (table, kind) in _HEADS.items()
    ]
    for auto, by_type, kind in [*choices, ("AutoModel", names.MODEL_MAPPING_NAMES, None)]:
        known = by_type.get(config.model_type, ())
        fits = saved_as & ({known} if isinstance(known, str) else set(known))
        if fits and not config.is_encoder_decoder:
            return auto, kind
    raise SecateursError(
        f"The model was saved as {listed(saved_as) or 'no class'}, but hf: takes models for "
        f"{', '.join(_HEADS)} and embeddings, without an encoder and a decoder. "
        "Build it in a file.py, or use secateurs from Python."
    )


def _with_tokenizer(known: Preprocessing, model: Any) -> Preprocessing:
    tokenizer, config = known.processor, model.config
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise SecateursError(
            "The model has no tokenizer. Save one beside it, with save_pretrained."
        )
    is_language_model = known.kind == "language_model"
    if tokenizer.pad_token is None and not is_language_model:
        tokenizer.pad_token = tokenizer.eos_token
        config.pad_token_id = tokenizer.pad_token_id
    positions = getattr(config, "max_position_embeddings", None) or math.inf
    usual = _WINDOW if is_language_model else _LONGEST_TEXT
    accepted = inspect.signature(model.forward).parameters
    inputs = [name for name in tokenizer.model_input_names if name in accepted]
    return replace(
        known,
        max_length=int(min(usual, tokenizer.model_max_length, positions)),
        token_inputs=["input_ids"] if is_language_model else inputs,
    )
