"""Putting an embedder's prompts in front of its texts."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

from secateurs._store.libraries import is_pipeline, search_prompts


def prompts_of(model: Any) -> list[str] | None:
    """Return those of a `SentenceTransformer`."""
    return search_prompts(vars(model)) if is_pipeline(model) and hasattr(model, "encode") else None


def prompted(example: Any, prompts: Sequence[str] | None) -> Any:
    """A pair is a query and a document. A single text is one of the two, the same in every pass."""
    if not prompts or isinstance(example, list):
        return example

    def with_prompt(text: str, turn: int) -> str:
        has_one = text.startswith(tuple(filter(None, prompts)))
        return text if has_one else prompts[turn % len(prompts)] + text

    if isinstance(example, str):
        return with_prompt(example, crc32(example[:100].encode(errors="replace")))
    return tuple(with_prompt(text, turn) for turn, text in enumerate(example))
