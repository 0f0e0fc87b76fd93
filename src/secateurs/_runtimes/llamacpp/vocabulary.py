"""A Hugging Face tokenizer as GGUF's metadata.

GGUF names a way of splitting text where tokenizer.json describes one. So each is tried in
llama.cpp, and the one that gives the tokenizer's own ids is written.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._runtimes.llamacpp.session import GgufModel

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_PROBES = (
    "The quick brown fox can't jump over 12345 lazy dogs, and WE'LL see; it's 3.14!",
    "def f(x):\n\tif x<=10:\n\n        return (x+1)*2  # twice\r\n",
    "Über naïve cafés: привет, 你好。🙂 camelCaseWords (and.more) 2024-01-02 /a/b\n\n",
    "In 1999 there were 1000000 of them .\nThe end",
)


@dataclass(frozen=True)
class Splitting:
    model: str  # "gpt2" for byte-level BPE, "llama" for SentencePiece
    name: str
    adds_space: bool = False


_BYTE_LEVEL = [Splitting("gpt2", x) for x in ("gpt-2", "smollm", "qwen2", "llama-bpe", "tekken")]
_SENTENCEPIECE = [Splitting("llama", "default", adds_space) for adds_space in (True, False)]


def find_splitting(tokenizer: Any, rows: int) -> Splitting:
    gguf, scratch = optional("gguf"), Scratch()
    expected = [tokenizer.encode(text, add_special_tokens=False) for text in _PROBES]
    for number, splitting in enumerate(_splittings(tokenizer)):
        writer = gguf.GGUFWriter(file := scratch.path / f"{number}.gguf", "llama")
        add_vocabulary(writer, tokenizer, splitting, rows, [])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        loaded = GgufModel(file, only_tokenizer=True)
        if [loaded.encode(text, add_special_tokens=False) for text in _PROBES] == expected:
            return splitting
    raise SecateursError(
        f"GGUF cannot hold this {type(tokenizer).__name__}: llama.cpp would split text "
        "differently. "
        "It takes the byte-level BPE of GPT-2, SmolLM, Qwen, Llama 3 and Mistral, and the "
        "SentencePiece BPE of Llama 2. Use ONNX Runtime with new_tokens instead."
    )


def _splittings(tokenizer: Any) -> list[Splitting]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        return []
    content = json.loads(tokenizer.backend_tokenizer.to_str())
    if content["model"]["type"] != "BPE" or not content["model"]["merges"]:
        return []
    if '"ByteLevel"' in json.dumps(content["pre_tokenizer"]):
        return _BYTE_LEVEL
    # llama.cpp aborts on a character that it cannot spell in bytes.
    has_bytes = sum(map(bool, map(_BYTE_TOKEN.fullmatch, content["model"]["vocab"]))) == 256
    return _SENTENCEPIECE if has_bytes else []


def pieces_of(tokenizer: Any, rows: int) -> list[str]:
    """Return the token of each row of the model's table, which may have spare rows."""
    known = {number: piece for piece, number in tokenizer.get_vocab().items()}
    return [known.get(number, f"[PAD{number}]") for number in range(rows)]


def add_vocabulary(
    writer: Any, tokenizer: Any, splitting: Splitting, rows: int, ends: Sequence[int]
) -> None:
    """`ends` are the tokens at which generation stops, beside the tokenizer's own."""
    content, kinds = json.loads(tokenizer.backend_tokenizer.to_str()), optional("gguf").TokenType
    pieces, known = pieces_of(tokenizer, rows), {*tokenizer.get_vocab().values()}
    merges = [x.split(" ") if isinstance(x, str) else x for x in content["model"]["merges"]]
    added = {each["id"]: each["special"] for each in content["added_tokens"]}

    def kind(number: int, piece: str) -> int:
        if splitting.model == "llama" and _BYTE_TOKEN.fullmatch(piece):
            return kinds.BYTE
        if number in added:
            return kinds.CONTROL if added[number] else kinds.USER_DEFINED
        return kinds.NORMAL if number in known else kinds.UNUSED

    writer.add_tokenizer_model(splitting.model)
    writer.add_tokenizer_pre(splitting.name)
    writer.add_token_list(pieces)
    writer.add_token_types([int(kind(*each)) for each in enumerate(pieces)])
    if splitting.model == "gpt2":
        writer.add_token_merges([" ".join(each) for each in merges])
    else:  # It merges the pair with the highest score first.
        ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
        writer.add_token_scores([-float(ranks.get(each, len(merges))) for each in pieces])
        writer.add_add_space_prefix(splitting.adds_space)
    for name in ("bos", "eos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{name}_token_id")) is not None and number < rows:
            getattr(writer, f"add_{name}_token_id")(number)
    others = (each for each in ends if each != tokenizer.eos_token_id and each < rows)
    for add, number in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False
    ):
        add(number)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
