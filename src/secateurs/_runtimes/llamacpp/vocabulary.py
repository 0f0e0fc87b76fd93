"""A Hugging Face tokenizer as GGUF's metadata.

GGUF names a way of splitting text where tokenizer.json describes one. So each is tried in
llama.cpp, and the one that gives the tokenizer's own ids is written.
"""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._runtimes.llamacpp.session import GgufModel
from secateurs._runtimes.tokenization import MAY_DIFFER, PROBES, chat_templates, misread

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_BETWEEN = "", "", " ", "\n", "7", ".", "'S", "a", "B"  # the tokens of a made-up text
_DRAWS = 2000
# GGUF has no list of end tokens, but llama.cpp stops at each of these.
_END_KEYS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"


@dataclass(frozen=True)
class Splitting:
    model: str  # "gpt2" for byte-level BPE, "llama" for SentencePiece
    name: str
    adds_space: bool = False


_NAMES = "gpt-2", "smollm", "qwen2", "llama-bpe", "tekken", "gpt-4o", "deepseek-v3", "falcon"
_BYTE_LEVEL = [Splitting("gpt2", name) for name in _NAMES]
_SENTENCEPIECE = [Splitting("llama", "default", adds_space) for adds_space in (True, False)]


def find_splitting(tokenizer: Any, rows: int) -> Splitting:
    gguf, scratch, errors = optional("gguf"), Scratch(), dict[Splitting, float]()
    pieces = {*pieces_of(tokenizer, rows)}
    texts = [*PROBES, _made_up_text(tokenizer, rows)]
    for number, splitting in enumerate(_splittings(tokenizer)):
        writer = gguf.GGUFWriter(file := scratch.path / f"{number}.gguf", "llama")
        add_vocabulary(writer, tokenizer, splitting, rows)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        errors[splitting] = misread(tokenizer, GgufModel(file, only_tokenizer=True), texts, pieces)
        if not errors[splitting]:
            break
    if min(errors.values(), default=1) > MAY_DIFFER:
        raise SecateursError(
            f"GGUF cannot hold this {type(tokenizer).__name__}: llama.cpp would split text "
            "differently. It takes the byte-level BPE of GPT-2, SmolLM, Qwen, Llama 3, Mistral, "
            "GPT-4o, DeepSeek-V3 and Falcon, and the SentencePiece BPE of Llama 2. Use ONNX "
            "Runtime with new_tokens instead."
        )
    return min(errors, key=errors.__getitem__)


def _made_up_text(tokenizer: Any, rows: int) -> str:
    """Join the tokenizer's own tokens, since two ways of splitting differ only inside of those."""
    added, draw = tokenizer.get_added_vocab(), random.Random(0)
    longer = [
        x for x in pieces_of(tokenizer, min(rows, len(tokenizer))) if x[1:] and x not in added
    ]
    drawn = draw.choices(longer, k=_DRAWS if longer else 0)
    texts = (tokenizer.convert_tokens_to_string(["a", each])[1:] for each in drawn)
    return "a" + "".join(each + draw.choice(_BETWEEN) for each in texts if each.isascii())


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


def add_vocabulary(writer: Any, tokenizer: Any, splitting: Splitting, rows: int) -> None:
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


def add_special_tokens(
    writer: Any, tokenizer: Any, rows: int, first: str | None, ends: Sequence[str]
) -> None:
    """Tokens are given by their texts, since a cut vocabulary has other ids."""
    ids = {piece: number for piece, number in tokenizer.get_vocab().items() if number < rows}
    named = {"bos": first, "unknown": tokenizer.unk_token, "padding": tokenizer.pad_token}
    ordered = filter(ids.__contains__, dict.fromkeys([tokenizer.eos_token, *ends]))
    for key, piece in (named | dict(zip(_END_KEYS, ordered, strict=False))).items():
        if piece in ids:
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", ids[piece])
    around = tokenizer.encode("a")
    writer.add_add_bos_token(around[0] == ids.get(first))
    writer.add_add_eos_token(around[-1] == tokenizer.eos_token_id)
    templates = chat_templates(tokenizer).items()
    writer.add_chat_template(
        [{"name": name, "template": _with_its_tokens(text, tokenizer)} for name, text in templates]
    )


def _with_its_tokens(template: str, tokenizer: Any) -> str:
    """llama.cpp always gives a template a first and a last token, and never any other."""
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        token = getattr(tokenizer, name)
        if name in template and bool(token) != (name in ("bos_token", "eos_token")):
            template = (
                f"{{% set {name} = {json.dumps(token or '', ensure_ascii=False)} %}}\n{template}"
            )
    return template
