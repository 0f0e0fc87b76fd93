"""Generating with a cached decoder's ONNX files."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from secateurs._data.calls import as_array
from secateurs._errors import SecateursError, summarise
from secateurs._runtimes.generation import Generator, Source
from secateurs._runtimes.onnxruntime.cached.graphs import ENCODER, PAST, PRESENT
from secateurs._runtimes.onnxruntime.on_device import open_session

GENAI_CONFIG = "genai_config.json"


def is_cached_decoder(file: Path) -> bool:
    has_companion = any(file.with_name(each).is_file() for each in (GENAI_CONFIG, ENCODER))
    if not (file.suffix.lower() == ".onnx" and has_companion):
        return False
    try:
        inputs = onnx.load(file, load_external_data=False).graph.input
    except Exception:  # Whoever opens the file next says what is wrong with it.
        return False
    return any(each.name.startswith(PAST) for each in inputs)


def open_decoder(file: Path, threads: int | None) -> Generator:
    try:
        if (encoder := file.with_name(ENCODER)).is_file():
            return _EncoderDecoder(open_session(encoder, threads), open_session(file, threads))
        return _Decoder(open_session(file, threads), file.with_name(GENAI_CONFIG))
    except Exception as error:  # the runtime's errors have no common base
        raise SecateursError(f"'{file}' is not a cached decoder ({summarise(error)}).") from error


def _cache_shapes(session: onnxruntime.InferenceSession) -> dict[str, tuple[int, int]]:
    """Return the heads and the head size of each input that holds a part of the cache."""
    shapes = {
        x.name: (x.shape[1], x.shape[3]) for x in session.get_inputs() if x.name.startswith(PAST)
    }
    if not shapes:
        raise ValueError(f"it has no input named {PAST}")
    return shapes


class _Decoder(Generator):
    """The past and the present share their memory, as in onnxruntime-genai."""

    def __init__(self, session: onnxruntime.InferenceSession, config: Path) -> None:
        self._session, self._shapes = session, _cache_shapes(session)
        # genai's own builder leaves the head size open in the graph.
        if unsized := {k: x[0] for k, x in self._shapes.items() if not isinstance(x[1], int)}:
            size = json.loads(config.read_bytes())["model"]["decoder"]["head_size"]
            self._shapes |= {name: (heads, size) for name, heads in unsized.items()}
        self._takes_positions = any(each.name == "position_ids" for each in session.get_inputs())
        self._binding, self._capacity, self._length = session.io_binding(), 0, 0
        self._buffers: list[onnxruntime.OrtValue] = []

    def start(self, ids: Sequence[int], source: Source, room: int) -> Tensor:
        if len(ids) + room > self._capacity:
            self._capacity, self._buffers = len(ids) + room, []
            self._binding.clear_binding_outputs()
            self._binding.bind_output("logits")
            for name, (heads, size) in self._shapes.items():
                zeros = np.zeros((1, heads, self._capacity, size), np.float32)
                self._buffers.append(buffer := onnxruntime.OrtValue.ortvalue_from_numpy(zeros))
                self._binding.bind_ortvalue_input(name, buffer)
                self._binding.bind_ortvalue_output(name.replace(PAST, PRESENT), buffer)
        self._length = 0
        return self._read(ids)

    def step(self, token: int) -> Tensor:
        return self._read([token])

    def rewind(self, length: int) -> None:
        self._length = length

    def _read(self, ids: Sequence[int]) -> Tensor:
        first, self._length = self._length, self._length + len(ids)
        feed = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, self._length), np.int64),
        }
        if self._takes_positions:
            feed["position_ids"] = np.arange(first, self._length, dtype=np.int64)[None]
        for name, array in feed.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("logits")  # anew, since its shape may follow the input's
        self._session.run_with_iobinding(self._binding)
        return torch.from_numpy(self._binding.get_outputs()[0].numpy()[0, -1].copy())


class _EncoderDecoder(Generator):
    def __init__(
        self, encoder: onnxruntime.InferenceSession, decoder: onnxruntime.InferenceSession
    ) -> None:
        self._encoder, self._decoder, self._shapes = encoder, decoder, _cache_shapes(decoder)
        self._cross: dict[str, np.ndarray] = {}
        self._past: dict[str, np.ndarray] = {}

    def start(self, ids: Sequence[int], source: Source, room: int) -> Tensor:
        feed = {each.name: as_array(source[each.name]) for each in self._encoder.get_inputs()}
        names = [each.name for each in self._encoder.get_outputs()]
        self._cross = dict(zip(names, self._encoder.run(None, feed), strict=True))
        self._past = {
            name: np.zeros((1, heads, 0, size), np.float32)
            for name, (heads, size) in self._shapes.items()
        }
        return self._read(ids)

    def step(self, token: int) -> Tensor:
        return self._read([token])

    def rewind(self, length: int) -> None:
        self._past = {name: each[:, :, :length] for name, each in self._past.items()}

    def _read(self, ids: Sequence[int]) -> Tensor:
        feed = {"input_ids": np.array([ids], np.int64), **self._past, **self._cross}
        logits, *present = self._decoder.run(None, feed)
        self._past = dict(zip(self._past, present, strict=True))
        return torch.from_numpy(logits[0, -1])
