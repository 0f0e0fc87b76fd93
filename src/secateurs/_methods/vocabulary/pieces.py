"""Reading a Hugging Face tokenizer's vocabulary, and writing one that avoids the dropped tokens."""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, option_name

_KINDS = ("WordPiece", "BPE", "Unigram")
_LETTERS = {"LETTER", "SYLLABLE", "IDEOGRAPH", "CHARACTER", "CHOSEONG", "JUNGSEONG", "JONGSEONG"}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True, eq=False)
class Pieces:
    """A tokenizer's tokens, by id. An id that it never gives has an empty piece."""

    pieces: list[str]
    texts: list[str]  # what each stands for, with a space before the start of a word
    log_priors: np.ndarray  # how likely the tokenizer takes each to be
    required: frozenset[int]  # those without which some text could not be spelled
    parents: Mapping[int, tuple[int, int]]  # from which BPE merges a token
    unknown: int | None

    def substitutes(self, kept: np.ndarray) -> np.ndarray:
        """Return, for each id, the longest kept token that it starts with, or else the unknown."""
        ids = {self.pieces[number]: number for number in np.flatnonzero(kept).tolist()}
        fallback = int(kept.argmax()) if self.unknown is None else self.unknown
        found = np.arange(len(kept))
        for number in np.flatnonzero(~kept).tolist():
            piece = self.pieces[number]
            starts = (piece[:n] for n in range(len(piece) - 1, 2 if piece[:2] == "##" else 0, -1))
            found[number] = next((ids[each] for each in starts if each in ids), fallback)
        return found


def require_editable(tokenizer: Any) -> None:
    if tokenizer is None:
        raise SecateursError(
            f"The method 'vocabulary' needs the model's tokenizer. Pass {option_name('tokenizer')}="
            "AutoTokenizer.from_pretrained(...), or on the command line name the model with hf:."
        )
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if (kind := type(getattr(backend, "model", tokenizer)).__name__) not in _KINDS:
        raise SecateursError(
            "The method 'vocabulary' takes a Hugging Face tokenizer that is backed by a WordPiece, "
            f"BPE or Unigram model of the tokenizers library, but got a {kind}."
        )


def read_pieces(tokenizer: Any, rows: int) -> Pieces:
    """`rows` is the length of the model's table, which may have spare rows."""
    content = json.loads(tokenizer.backend_tokenizer.to_str())
    model, ids = content["model"], tokenizer.get_vocab()
    own = max(_model_ids(model).values()) + 1
    if not own <= rows <= 1.5 * own + 1024:
        raise SecateursError(
            f"The tokenizer has {own:,} tokens, but the model's token table has {rows:,} rows. "
            "Pass the tokenizer that the model was trained with."
        )
    pieces = [""] * rows
    for piece, number in ids.items():
        if number < rows:
            pieces[number] = piece
    # WordPiece and BPE number their tokens roughly by frequency, which follows Zipf's law.
    log_priors = -np.log(np.arange(rows) + 10.0)
    if model["type"] == "Unigram":
        scores = [score for _, score in model["vocab"]]
        log_priors = np.pad(scores, (0, rows - len(scores)), constant_values=min(scores))
    is_byte_level = '"ByteLevel"' in json.dumps([content["pre_tokenizer"], content["decoder"]])
    texts = [_text_of(piece, model, is_byte_level) for piece in pieces]
    unknown = model.get("unk_id", ids.get(model.get("unk_token")))
    spells_with_all = model["type"] == "BPE" and unknown is None

    def spells(piece: str, text: str) -> bool:
        is_ascii_character = len(text.strip()) <= 1 and text.isascii() and bool(piece)
        is_base = spells_with_all and len(_without_affixes(piece, model)) == 1
        return is_ascii_character or is_base or bool(_BYTE_TOKEN.fullmatch(piece))

    required = {n for n, pair in enumerate(zip(pieces, texts, strict=True)) if spells(*pair)}
    required |= {each["id"] for each in content["added_tokens"]} | {unknown or 0}
    parents: dict[int, tuple[int, int]] = {}
    for left, right in _merges(model):
        parents.setdefault(ids[_merged(left, right, model)], (ids[left], ids[right]))
    inside = frozenset(each for each in required if each < rows)
    return Pieces(pieces, texts, log_priors, inside, parents, unknown)


def edited_tokenizer(tokenizer: Any, ids: tuple[int, ...], renumbered: bool) -> Any:
    """Return a tokenizer that gives only these ids, or with `renumbered` their positions."""
    scratch = Scratch()
    tokenizer.save_pretrained(scratch.path)
    for name in tokenizer.vocab_files_names.values():
        if name != "tokenizer.json":  # Any other file would still hold the whole vocabulary.
            (scratch.path / name).unlink(missing_ok=True)
    (scratch.path / "added_tokens.json").unlink(missing_ok=True)
    file, settings = scratch.path / "tokenizer.json", scratch.path / "tokenizer_config.json"
    content, config = json.loads(file.read_bytes()), json.loads(settings.read_bytes())
    new_ids = {old: new if renumbered else old for new, old in enumerate(ids)}
    _edit_model(content["model"], new_ids, renumbered)
    if renumbered:
        content["added_tokens"] = [x for x in content["added_tokens"] if x["id"] in new_ids]
        _renumber([content[key] for key in ("added_tokens", "post_processor", "padding")], new_ids)
        config.pop("added_tokens_decoder", None)
    file.write_text(json.dumps(content), encoding="utf-8")
    settings.write_text(json.dumps(config), encoding="utf-8")
    return type(tokenizer).from_pretrained(scratch.path)


def _edit_model(model: dict[str, Any], new_ids: dict[int, int], renumbered: bool) -> None:
    old_ids = _model_ids(model)
    if "merges" in model:
        model["merges"] = [
            [left, right]
            for left, right in _merges(model)
            if all(old_ids[each] in new_ids for each in (left, right, _merged(left, right, model)))
        ]

    def name(piece: str, number: int) -> str:
        # The ids must have no gaps. No text matches a piece with a space inside.
        return piece if number in new_ids else f"<dropped {number}>"

    if model["type"] == "Unigram":
        entries = enumerate(model["vocab"])
        model["vocab"] = [
            [name(p, n), s] for n, (p, s) in entries if n in new_ids or not renumbered
        ]
        model["unk_id"] = new_ids.get(model["unk_id"])
    else:
        model["vocab"] = {
            name(piece, number): new_ids.get(number, number)
            for piece, number in old_ids.items()
            if number in new_ids or not renumbered
        }


def _renumber(part: Any, new_ids: dict[int, int]) -> None:
    """Change the ids of special tokens, wherever a part of tokenizer.json names them."""
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        if key in ("id", "pad_id") and isinstance(value, int):
            part[key] = new_ids[value]
        elif key == "ids":
            part[key] = [new_ids[each] for each in value]
        elif key in ("sep", "cls"):
            value[1] = new_ids[value[1]]
        elif isinstance(value, dict | list):
            _renumber(value, new_ids)


def _model_ids(model: dict[str, Any]) -> dict[str, int]:
    if model["type"] == "Unigram":
        return {piece: number for number, (piece, _) in enumerate(model["vocab"])}
    return model["vocab"]


def _merges(model: dict[str, Any]) -> list[list[str]]:
    return [each.split(" ") if isinstance(each, str) else each for each in model.get("merges", ())]


def _merged(left: str, right: str, model: dict[str, Any]) -> str:
    return left + right.removeprefix(model.get("continuing_subword_prefix") or "")


def _without_affixes(piece: str, model: dict[str, Any]) -> str:
    piece = piece.removeprefix(model.get("continuing_subword_prefix") or "") or piece
    return piece.removesuffix(model.get("end_of_word_suffix") or "") or piece


def _text_of(piece: str, model: dict[str, Any], is_byte_level: bool) -> str:
    text = _without_affixes(piece, model)
    if is_byte_level and all(each in _byte_values() for each in text):
        return bytes(map(_byte_values().__getitem__, text)).decode(errors="replace")
    starts_word = model["type"] == "WordPiece" and text == piece
    return " " * starts_word + text.replace("▁", " ")


@cache
def _byte_values() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as characters from 256 on."""
    visible = [n for n in range(256) if chr(n).isprintable() and n != ord(" ")]
    others = [n for n in range(256) if n not in visible]
    return {chr(n): n for n in visible} | {chr(256 + k): n for k, n in enumerate(others)}


@cache
def script_of(character: str) -> str | None:
    """Return the script of a letter, which is the first word of its name in Unicode."""
    first, *others = re.split("[ -]", unicodedata.name(character, ""))
    if not (character.isalpha() and _LETTERS.intersection(others)) or first == "MODIFIER":
        return None
    return first if first == "CJK" else first.title()
