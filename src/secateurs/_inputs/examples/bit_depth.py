"""Scaling images of more than 8 bits a channel, whose files rarely say which value is white."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from secateurs._errors import SecateursError
from secateurs._extras import optional

_USUAL_WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_BITS_PER_SAMPLE = 258  # the TIFF tag
_COLOUR_16 = "16-bit colour"
_FULL_RANGE = {"float": 1, "12-bit": 2**12 - 1, "16-bit": 2**16 - 1}


@dataclass(frozen=True)
class DecodedImage:
    location: str
    image: Any  # Pillow's
    depth: str | None  # "float", "32-bit" and so on, or None for at most 8 bits a channel


def depth_of(file: Any) -> str | None:
    """Name the pixel type of an image that Pillow has opened but not yet loaded."""
    if file.mode.startswith("I;16"):
        return "12-bit" if getattr(file, "tag_v2", {}).get(_BITS_PER_SAMPLE) == (12,) else "16-bit"
    if file.mode in ("F", "I"):
        return "float" if file.mode == "F" else "32-bit"
    raw_modes = str([tile[3] for tile in file.tile])
    return _COLOUR_16 if any(f";16{order}" in raw_modes for order in "BLN") else None


def infer_white_level(images: Iterable[DecodedImage], depth: str) -> float:
    """Return the smallest usual white level that holds all images of this depth.

    They share one level, so that a dark image stays darker than the others.
    """
    if depth == "12-bit":
        return _FULL_RANGE[depth]
    peaks = [(_peak(each), each.location) for each in images if each.depth == depth]
    peak, brightest = max(peaks)
    if depth == _COLOUR_16:
        if peak < 16:  # of the high byte
            raise SecateursError(
                f"{brightest} and the other 16-bit colour images use at most 12 of their bits. "
                "Only the upper 8 of the 16 can be read, so they would be almost black. Scale "
                "them to the full range, or save them as arrays in an .npz file."
            )
        return 255
    level = next((each for each in _USUAL_WHITE_LEVELS if peak <= each), None)
    if level is None or 0 < peak < level / 8:
        raise SecateursError(
            f"{brightest} is the brightest {depth} image, with pixels up to {peak:g}, which does "
            "not tell what value is white. Give that value with --pixel-max."
        )
    for own_peak, location in peaks:
        if 0 < own_peak <= level / 255:
            raise SecateursError(
                f"{location} has pixels up to {own_peak:g}, and would be black beside {brightest}, "
                f"which reaches {peak:g}. Save them on one scale, or pass --pixel-max {level}."
            )
    if level != _FULL_RANGE.get(depth):
        warnings.warn(
            f"The brightest {depth} image, {brightest}, has pixels up to {peak:g}, so {level} is "
            "taken as white. To use another value, pass --pixel-max.",
            stacklevel=2,
        )
    return level


def to_8_bits(decoded: DecodedImage, white_level: float) -> Any:
    if decoded.depth == _COLOUR_16:  # Pillow has kept the high byte of each value
        return decoded.image
    if (peak := _peak(decoded)) > white_level:
        raise SecateursError(
            f"{decoded.location} has pixels up to {peak:g}, above --pixel-max {white_level:g}."
        )
    scaled = np.asarray(decoded.image, np.float64) * (255 / white_level)
    return optional("PIL.Image").fromarray(scaled.round().astype(np.uint8))


def _peak(decoded: DecodedImage) -> float:
    """The largest pixel value, of an image whose values can all be brightnesses."""
    values = np.asarray(decoded.image)
    if not (np.isfinite(values).all() and values.min() >= 0):
        raise SecateursError(
            f"{decoded.location} has negative, NaN or infinite pixels. Scale the images from 0 "
            "up, or save them as arrays in an .npz file, which reach the model as they are."
        )
    return float(values[..., :3].max() if values.ndim == 3 else values.max())
