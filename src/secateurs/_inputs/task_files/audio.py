"""Speech: audio files in a folder, or a table that names or holds them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.signal import resample_poly
from torch import Tensor

from secateurs._errors import SecateursError, summarise
from secateurs._extras import optional
from secateurs._inputs.decoder_inputs import own_transcripts
from secateurs._inputs.examples.columns import Columns, find_columns
from secateurs._inputs.files import open_table
from secateurs._inputs.files.table import Row, Table, file_in, lines, listed, reading
from secateurs._inputs.models.preprocessing import Preprocessing
from secateurs._inputs.models.signature import Runnable, input_names
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.task_files.single_examples import SingleExamples
from secateurs._progress import Progress

_ENDINGS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif")
_TRANSCRIPTS = ("text", "transcript", "transcription", "sentence", "normalized_text", "label")


def open_speech(
    path: Path,
    model: Runnable,
    preprocessing: Preprocessing,
    options: ReadOptions,
    progress: Progress,
) -> SingleExamples:
    table = _open_folder(path) if path.is_dir() else open_table(path)
    columns = _columns(table, preprocessing, options)
    labels = f"transcripts from '{columns.label}'" if columns.label else "no transcripts"
    progress.say(f"Reading '{path}': audio from {listed(columns.inputs)}, {labels}")
    encode = _encoder(preprocessing.processor, model, table.path.parent)
    return SingleExamples(
        table, columns, preprocessing, encode, _transcript if columns.label else None
    )


def speech_windows(speech: SingleExamples, most: int) -> Iterator[Any]:
    """Yield the features of a sample of the recordings, as pairs with any transcripts.

    A long recording gives several windows, among which its transcript cannot be divided.
    """
    extractor, columns = speech.preprocessing.processor.feature_extractor, speech.columns
    rate, chosen = extractor.sampling_rate, speech.sample(most, 0).sampled or ()
    rows = speech.table.rows([*columns.inputs, *filter(None, [columns.label])])
    for location, (cell, *text) in (row for n, row in enumerate(rows) if n in chosen):
        samples = waveform(location, cell, speech.table.path.parent, rate)
        count = math.ceil(len(samples) / getattr(extractor, "n_samples", len(samples)))
        for window in np.array_split(samples, count):
            inputs = dict(extractor(window, sampling_rate=rate, return_tensors="pt"))
            yield (inputs, _transcript(location, *text)) if text and count == 1 else inputs


def _open_folder(folder: Path) -> Table:
    """Open a folder of recordings, with transcripts in NAME.txt or LibriSpeech's *.trans.txt."""
    with reading(folder):
        files = sorted(f for f in folder.rglob("[!.]*") if f.suffix.lower() in _ENDINGS)
        lists = [line.split(None, 1) for f in folder.rglob("*.trans.txt") for line in lines(f)]
    if not files:
        raise SecateursError(f"'{folder}' holds no audio that ends in {', '.join(_ENDINGS)}.")
    listed_texts = dict(entry for entry in lists if len(entry) == 2)

    def transcript(file: Path) -> str | None:
        beside = file.with_suffix(".txt")
        return "".join(lines(beside)) if beside.is_file() else listed_texts.get(file.stem)

    def read(columns: Sequence[str]) -> Iterator[Row]:
        for file in files:
            yield f"'{file}'", [file if name == "audio" else transcript(file) for name in columns]

    with reading(folder):
        has_texts = any(map(transcript, files))
    return Table(folder, ["audio", "text"] if has_texts else ["audio"], read)


def _columns(table: Table, preprocessing: Preprocessing, options: ReadOptions) -> Columns:
    found = [name for name, cell in table.first_row(table.columns).items() if _is_audio(cell)]
    named = table.find("audio")
    inputs = options.input_column or ([named] if named else found)
    if len(inputs) != 1:
        raise SecateursError(
            f"Name the one column of '{table.path}' that holds the audio with --input-column. "
            f"It has {listed(table.columns)}."
        )
    label = options.label_column or table.find(*_TRANSCRIPTS)
    no_labels = options.no_labels or not label
    chosen = replace(options, input_column=inputs, label_column=label, no_labels=no_labels)
    return find_columns(table, preprocessing, [], chosen)


def _is_audio(cell: Any) -> bool:
    if isinstance(cell, dict):
        return "bytes" in cell or "array" in cell
    return isinstance(cell, bytes) or str(cell).lower().endswith(_ENDINGS)


def _transcript(location: str, cell: Any) -> str:
    if not isinstance(cell, str):
        raise SecateursError(f"{location} has no transcript. Give it one, or pass --no-labels.")
    return cell


def waveform(location: str, cell: Any, folder: Path, rate: int) -> np.ndarray:
    """Decode one recording to mono at `rate` samples a second. Paths count from `folder`."""
    soundfile = optional("soundfile")
    try:
        if isinstance(cell, dict) and cell.get("array") is not None:
            samples, own_rate = np.asarray(cell["array"], np.float32), int(cell["sampling_rate"])
        else:
            file = file_in(cell, folder)
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
            samples = channels.mean(1)
        if samples.ndim != 1 or not samples.size:
            raise ValueError(f"its samples have the shape {list(samples.shape)}")
        return resample_poly(samples, rate, own_rate)
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise SecateursError(f"{location} is not readable audio ({summarise(error)}).") from error


def _encoder(processor: Any, model: Runnable, folder: Path) -> Callable[[list[Row]], Any]:
    extractor, arguments = processor.feature_extractor, input_names(model)
    rate, longest = extractor.sampling_rate, getattr(extractor, "n_samples", np.inf)
    drafts: dict[str, Tensor] = {}

    def encode(rows: list[Row]) -> dict[str, Tensor]:
        ((location, (cell,)),) = rows
        samples = waveform(location, cell, folder, rate)
        if len(samples) > longest:
            raise SecateursError(
                f"{location} lasts {len(samples) / rate:.1f} seconds, but the model hears only "
                f"the first {longest / rate:g}. Split the recording."
            )
        features = extractor(samples, sampling_rate=rate, return_tensors="pt")
        inputs = {name: features[name] for name in features if name in arguments}
        if "decoder_input_ids" in arguments:
            if location not in drafts:
                drafts[location] = _decoder_ids(model, inputs, processor.tokenizer)
            inputs["decoder_input_ids"] = drafts[location]
        return inputs

    return encode


def _decoder_ids(model: Any, inputs: dict[str, Tensor], tokenizer: Any) -> Tensor:
    """Return the decoder's input: the model's own transcript, or for an ONNX file the prompt."""
    if isinstance(model, Path):
        return torch.tensor([getattr(tokenizer, "prefix_tokens", None) or [tokenizer.eos_token_id]])
    return own_transcripts(model, inputs)
