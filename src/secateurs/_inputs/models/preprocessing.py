"""The settings that turn users' files into a model's inputs, and their file in a result."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from secateurs._errors import SecateursError, require_number, summarise
from secateurs._extras import optional
from secateurs._inputs.files.table import lines, reading
from secateurs._inputs.options import ReadOptions
from secateurs._store.folder import PREPROCESSING, PROCESSOR

_FORMAT = 1
_MAX_IMAGE_SIDE = 16384
_TEXT_KINDS = ("text", "tokens", "language_model", "text_without_labels", "question_answering")
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")


@dataclass(frozen=True)
class ImageTransform:
    """Resize, crop the centre, scale to 0..1 and normalise."""

    resize: list[int] | None = None  # the shorter side, or the height and the width
    crop: list[int] | None = None
    interpolation: str = "bilinear"
    mean: list[float] | None = None
    std: list[float] | None = None
    channels: int | None = None

    def __post_init__(self) -> None:
        for size in filter(None, (self.resize, self.crop)):
            if len(size) > 2 or not all(type(n) is int and 0 < n <= _MAX_IMAGE_SIDE for n in size):
                raise SecateursError(
                    f"An image size is one or two numbers up to {_MAX_IMAGE_SIDE}, but got {size}."
                )
        for name, values in ("mean", self.mean), ("std", self.std):
            if values and not (
                len(values) in (1, self.channels or 3) and math.isfinite(sum(values))
            ):
                raise SecateursError(
                    f"--{name} takes one number, or one for each channel, but got {values}."
                )
        if self.std and min(self.std) <= 0:
            raise SecateursError(f"--std must be above 0, but got {self.std}.")
        if self.interpolation not in _INTERPOLATIONS:
            raise SecateursError(f"There is no interpolation {self.interpolation!r}.")


@dataclass(frozen=True)
class Preprocessing:
    """How a model's inputs and labels are made from a data file."""

    # "image", "image_without_labels", "detection", "speech", one of `_TEXT_KINDS`, or None
    kind: str | None = None
    classes: list[str] | None = None
    image: ImageTransform | None = None
    max_length: int | None = None
    token_inputs: list[str] | None = None  # those of the tokenizer's outputs that the model takes
    processor: Any = None  # a Hugging Face tokenizer or image processor
    columns: list[str] | None = None  # the data's input columns, in the model's order
    pixel_max: float | None = None  # the value of white in images of more than 8 bits
    prompts: list[str] | None = None  # an embedder's prefixes, for queries and for documents

    def __post_init__(self) -> None:
        if self.pixel_max is not None:
            require_number("pixel_max", self.pixel_max, lambda white: white > 0, "above 0")

    @property
    def takes_text(self) -> bool:
        return self.kind in _TEXT_KINDS

    @property
    def takes_images(self) -> bool:
        return self.kind in ("image", "image_without_labels", "detection")

    @property
    def takes_labels(self) -> bool:
        return self.kind not in ("language_model", "text_without_labels", "image_without_labels")


def same_preprocessing(first: Preprocessing, second: Preprocessing) -> bool:
    def settings_of(each: Preprocessing) -> Any:
        processor = getattr(each.processor, "tokenizer", each.processor)
        settings = processor.get_vocab() if hasattr(processor, "get_vocab") else repr(processor)
        return each.kind, each.classes, each.image, settings

    return settings_of(first) == settings_of(second)


def with_options(preprocessing: Preprocessing, options: ReadOptions) -> Preprocessing:
    """Apply the options that the user gave on top of the model's own preprocessing."""
    changes: dict[str, Any] = {
        name: parse_numbers(f"--{name}", text, float)
        for name, text in (("mean", options.mean), ("std", options.std))
        if text
    }
    if options.image_size:
        size = parse_numbers("--image-size", options.image_size, int)
        changes |= {"resize": size, "crop": size * 2 if len(size) == 1 else size}
    if changes and preprocessing.processor is not None:
        raise SecateursError(
            "This model brings its own preprocessing: leave out --image-size, --mean and --std."
        )
    if options.prompt and (preprocessing.kind != "text_without_labels" or len(options.prompt) > 2):
        raise SecateursError(
            "--prompt is for a model that embeds texts: once for all its texts, or twice for "
            "queries and then documents."
        )
    if changes:
        image = replace(preprocessing.image or ImageTransform(), **changes)
        preprocessing = replace(preprocessing, kind=preprocessing.kind or "image", image=image)
    return replace(
        preprocessing,
        classes=_read_classes(options.classes) if options.classes else preprocessing.classes,
        prompts=options.prompt or preprocessing.prompts,
        max_length=options.max_length or preprocessing.max_length,
        pixel_max=preprocessing.pixel_max if options.pixel_max is None else options.pixel_max,
    )


def parse_numbers(option: str, text: str, kind: type) -> list[Any]:
    try:
        return [kind(part) for part in text.lower().replace("x", ",").split(",")]
    except ValueError:
        raise SecateursError(f"{option} takes numbers and commas, but got {text!r}.") from None


def _read_classes(text: str) -> list[str]:
    """Split names at commas, or read them from a file with one on each line."""
    if "," in text:
        return [name.strip() for name in text.split(",")]
    with reading(Path(text)):
        return [line.strip() for line in lines(Path(text)) if line.strip()]


def save_preprocessing(preprocessing: Preprocessing, folder: Path) -> None:
    """Write preprocessing.json, and any tokenizer or image processor, into a new folder."""
    if (processor := preprocessing.processor) is not None:
        for place in (folder, folder / PROCESSOR):  # The Auto classes look in the folder itself.
            processor.save_pretrained(place)
    content = {"format": _FORMAT} | asdict(replace(preprocessing, processor=processor is not None))
    if not preprocessing.prompts:  # Earlier releases read the file without this key.
        del content["prompts"]
    (folder / PREPROCESSING).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def saved_preprocessing(folder: Path) -> Preprocessing:
    if not (file := folder / PREPROCESSING).is_file():
        return Preprocessing()
    try:
        content = json.loads(file.read_bytes())
        if content.pop("format") > _FORMAT:
            raise SecateursError(f"'{file}' is from a newer version. Upgrade secateurs.")
        image = content.pop("image")
        saved = Preprocessing(image=image and ImageTransform(**image), **content)
        names = [*(saved.classes or ()), *(saved.token_inputs or ()), *(saved.columns or ())]
        names += saved.prompts or ()
        if not all(isinstance(name, str) for name in names):
            raise ValueError("a name is not text")
        if saved.takes_text and not (saved.processor and saved.token_inputs and saved.max_length):
            raise ValueError("it does not say how to tokenise")
        processor = (
            open_processor(folder / PROCESSOR, saved.takes_text, saved.kind == "speech")
            if saved.processor
            else None
        )
    except (AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise SecateursError(f"'{file}' is damaged ({summarise(error)}).") from error
    return replace(saved, processor=processor)


def open_processor(source: str | Path, takes_text: bool, takes_audio: bool = False) -> Any:
    if isinstance(source, Path) and not source.is_dir():  # transformers would search the hub
        raise FileNotFoundError(f"there is no folder '{source}'")
    transformers = optional("transformers")
    kind = transformers.AutoTokenizer if takes_text else transformers.AutoImageProcessor
    kind = transformers.AutoProcessor if takes_audio else kind
    return kind.from_pretrained(source, trust_remote_code=False)
