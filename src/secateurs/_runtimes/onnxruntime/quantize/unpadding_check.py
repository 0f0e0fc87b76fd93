"""Deciding whether a file may skip its padding, by running the float graph both ways."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.isolation import quiet
from secateurs._data.padding import attention_mask, without_padding
from secateurs._data.scratch import Scratch
from secateurs._runtimes.onnxruntime.artifact import OnnxArtifact
from secateurs._runtimes.onnxruntime.quantize.attention import fuse_attention
from secateurs._runtimes.onnxruntime.quantize.editing import tidy
from secateurs._runtimes.onnxruntime.quantize.files import save_apart
from secateurs._runtimes.onnxruntime.quantize.preparing import Shapes
from secateurs._runtimes.onnxruntime.quantize.unpadding import skip_padding
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.target import Target

_WORTH_SKIPPING = 0.1  # the share of the timed positions that are padding
_ZEROS = (
    "model.onnx does no work on padding, so its outputs at the positions that attention_mask hides "
    "are not the original's."
)


@dataclass(frozen=True)
class Unpadding:
    mask: int  # its place among the file's inputs
    notes: tuple[str, ...]


def checked_unpadding(source: OnnxArtifact, model: ir.Model, shapes: Shapes) -> Unpadding | None:
    """Only a token's own vector may change at padding. A score there competes with the others."""
    calls = source.workload.calls
    if np.mean([*map(_padded_share, calls)]) < _WORTH_SKIPPING:
        return None
    call, session = max(calls, key=_padded_share).fresh(), source.session()
    ends = call.rows(_mask_of(call).count_nonzero(1).argsort()[[0, -1]].tolist())
    call = ends if session.takes(ends) else call
    mask = _mask_of(call)
    mask[-1, mask[-1].nonzero()[1:-1:2]] = 0  # Gaps show a layer that does not heed the mask.
    place = [each is mask for each in trees.tensors(call)].index(True)
    try:
        with quiet():
            fuse_attention(model := model.clone(), shapes)
            skip_padding(tidy(model).graph, shapes, place)
            save_apart(tidy(model), file := (_scratch := Scratch()).path / "unpadded.onnx")
            found, expected = Session(file, Target()).outputs(call), session.outputs(call)
    except (OSError, MemoryError):
        raise
    except Exception:  # The runtime's errors have no common base.
        return None
    if all(map(close, found, expected)):
        return Unpadding(place, ())
    read = ([without_padding(each, call) for each in side] for side in (found, expected))
    return Unpadding(place, (_ZEROS,)) if all(map(close, *read)) else None


def _mask_of(call: Call) -> Tensor:
    mask = attention_mask(call)
    assert mask is not None
    return mask


def _padded_share(call: Call) -> float:
    mask = attention_mask(call)
    return 0 if mask is None or mask.ndim != 2 else (mask == 0).float().mean().item()
