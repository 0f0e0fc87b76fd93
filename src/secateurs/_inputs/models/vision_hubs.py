"""Image classifiers from timm and torchvision, each with the preprocessing it was trained with."""

import inspect
import math
from typing import Any, get_type_hints

from torch import nn

from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._inputs.models.checkpoints import Checkpoint, load_checkpoint, state_for
from secateurs._inputs.models.preprocessing import ImageTransform, Preprocessing


def from_timm(name: str, checkpoint: Checkpoint | None) -> tuple[nn.Module, Preprocessing]:
    timm, data = optional("timm"), optional("timm.data")
    model = timm.create_model(name, pretrained=checkpoint is None)
    if checkpoint:
        heads = model.pretrained_cfg.get("classifier") or ""
        head = heads if isinstance(heads, str) else heads[0]
        weight = state_for(model, checkpoint).get(f"{head}.weight")
        if weight is not None and len(weight) != model.num_classes:
            model = timm.create_model(name, num_classes=len(weight))
        load_checkpoint(model, checkpoint)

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


def from_torchvision(name: str, checkpoint: Checkpoint | None) -> tuple[nn.Module, Preprocessing]:
    models = optional("torchvision.models")
    name, _, tag = name.partition(".")
    if name not in models.list_models(models):
        raise SecateursError(
            f"torchvision has no image classifier '{name}'. Build other models in a file.py."
        )
    weights = models.get_model_weights(name)[tag.upper() or "DEFAULT"]
    classes = weights.meta["categories"]
    if checkpoint is None:
        model = models.get_model(name, weights=weights)
    else:
        model, count = _fine_tuned(models.get_model_builder(name), weights, checkpoint)
        classes = classes if count == len(classes) else None
    preset = weights.transforms()
    sizes = list(preset.resize_size), [preset.crop_size[0], preset.crop_size[-1]]
    image = ImageTransform(*sizes, preset.interpolation.value, [*preset.mean], [*preset.std], 3)
    return model, Preprocessing("image", classes, image)


def _fine_tuned(build: Any, weights: Any, checkpoint: Checkpoint) -> tuple[nn.Module, int]:
    """Build a torchvision model around a checkpoint. Return it with its number of classes."""
    settings = _pretrained_settings(build, weights, checkpoint)
    model, count = build(**settings), len(weights.meta["categories"])
    state = state_for(model, checkpoint)
    head = [key for key, module in model.named_modules() if hasattr(module, "weight")][-1]
    if (weight := state.get(f"{head}.weight")) is not None and len(weight) != count:
        model, count = build(**settings, num_classes=len(weight)), len(weight)
    # Fine-tuning often replaces the main head and leaves the auxiliary ones at 1,000 classes.
    for name, layer in list(model.named_modules()):
        saved = state.get(f"{name}.weight")
        if _is_auxiliary(name) and isinstance(layer, nn.Linear) and saved is not None:
            model.set_submodule(name, nn.Linear(layer.in_features, len(saved)))
    load_checkpoint(model, checkpoint)
    return model, count


def _pretrained_settings(build: Any, weights: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """The constructor arguments that torchvision sets only when it downloads weights itself."""
    settings = {
        "transform_input": True,
        "aux_logits": any(map(_is_auxiliary, checkpoint.state)),
        "init_weights": False,
        "image_size": weights.meta["min_size"][0],
    }
    accepted = inspect.signature(get_type_hints(build)["return"]).parameters
    return {name: value for name, value in settings.items() if name in accepted}


def _is_auxiliary(name: str) -> bool:
    return any(part.lower().startswith("aux") for part in name.split("."))
