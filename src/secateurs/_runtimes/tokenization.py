"""How a tokenizer reads texts, so that the one in a file can be compared with the original."""

import copy
import re
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from secateurs._extras import optional

PROBES = (
    "The quick brown fox can't jump over 12345 lazy dogs, and WE'LL see; it's 3.14!",
    "def f(x):\n\tif x<=10:\n\n        return (x+1)*2  # twice\r\n",
    "Über naïve cafés: привет, 你好。🙂 camelCaseWords (and.more) 2024-01-02 /a/b\n\n",
    "In 1999 there were 1000000 of them .\nThe end:\n\n1. one\n\n2. two  3   4\n  5",
)
# The share of tokens that may differ, since regular expressions differ on rare characters.
MAY_DIFFER = 0.002


def as_trained(tokenizer: Any) -> Any:
    """Return the tokenizer with the byte-level pre-tokenizer that its tokenizer.json describes.

    transformers rebuilds that from the tokenizer's class, and so loses steps such as SmolLM's
    splitting of digits.
    """
    try:
        find, backend = optional("transformers.utils").cached_file, tokenizer.backend_tokenizer
        file = find(tokenizer.name_or_path, "tokenizer.json", local_files_only=True)
        steps = backend.from_file(file).pre_tokenizer
        described, loaded = steps.__getstate__(), backend.pre_tokenizer.__getstate__()
    except Exception:  # It has no such file or no such step. The libraries raise many classes.
        return tokenizer
    if described == loaded or b'"ByteLevel"' not in described:
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.pre_tokenizer = steps
    return tokenizer


def split(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[str]:
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return tokenizer.convert_ids_to_tokens(ids)


def misread(original: Any, other: Any, texts: Iterable[str], among: Container[str]) -> float:
    """Return the share of the original's tokens, among these, that the other does not give."""
    missed = total = 0
    for text in texts:
        expected = Counter(each for each in split(original, text) if each in among)
        missed += (expected - Counter(split(other, text))).total()
        total += expected.total()
    return missed / max(total, 1)


def chat_templates(tokenizer: Any) -> dict[str, str]:
    """Return the templates by their names, as GGUF spells those."""
    given = getattr(tokenizer, "chat_template", None) or {}
    named = {"default": given} if isinstance(given, str) else given
    return {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in named.items()}
