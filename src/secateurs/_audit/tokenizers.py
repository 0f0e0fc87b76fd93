"""Checking the tokenizer, the end tokens and the chat templates that a generator's files bring.

Two generators' predictions are compared on the same ids, which cannot show a fault in these.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from secateurs._data.decoders import Passage
from secateurs._runtimes.generation import TokenSettings
from secateurs._runtimes.tokenization import MAY_DIFFER, PROBES, chat_templates, misread, split

_MAY_DIFFER_IF_CUT = 0.1  # A kept token may have lost one of the merges that led to it.
_ROLES = "system", "user", "assistant", "user"
_CHAT = [{"role": role, "content": f"Message {n}."} for n, role in enumerate(_ROLES)]
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]


def token_faults(
    original: TokenSettings, own: TokenSettings, passages: Sequence[Passage]
) -> list[str]:
    """Say in what ways a file would read or end a text differently from the original."""
    if not (original.tokenizer and own.tokenizer):
        return []
    return [
        *_reading_faults(original, own, passages),
        *_ending_faults(original, own),
        *_template_faults(original.tokenizer, own.tokenizer),
    ]


def _reading_faults(
    original: TokenSettings, own: TokenSettings, passages: Sequence[Passage]
) -> Iterator[str]:
    old, new = original.tokenizer, own.tokenizer
    ids = {piece: n for piece, n in old.get_vocab().items() if n < original.size}
    own_ids, added = new.get_vocab(), old.get_added_vocab().keys() & ids
    is_cut = own.size < original.size or any(x.startswith("<dropped ") for x in own_ids)
    if not is_cut and (moved := [x for x in ids if x not in added and own_ids.get(x) != ids[x]]):
        yield f"its tokenizer has {len(moved):,} tokens under wrong ids, such as {min(moved)!r}"
    # llama.cpp may put a space after a special token, so those are checked apart from the texts.
    texts = [old.decode(x.ids.tolist(), skip_special_tokens=True).strip() for x in passages]
    share = misread(old, new, [*PROBES, *texts], own_ids if is_cut else ids)
    if share > (_MAY_DIFFER_IF_CUT if is_cut else MAY_DIFFER):
        yield f"its tokenizer splits {share:.1%} of the texts' tokens differently"
    markers = sorted(x for x in added if x.strip("▁") and not x.startswith("<0x"))
    if unread := [x for x in markers if x in split(old, x) and x not in split(new, x)]:
        yield f"its tokenizer does not read {unread[0]!r} as one token"
    around = [[x for x in split(each, "a", True) if x in added] for each in (old, new)]
    if around[0] != around[1]:
        yield f"its tokenizer adds {around[1]} to each text, and the original's {around[0]}"


def _ending_faults(original: TokenSettings, own: TokenSettings) -> Iterator[str]:
    ends, own_ends = (
        {*each.tokenizer.convert_ids_to_tokens([n for n in each.end_tokens if n < each.size])}
        for each in (original, own)
    )
    if missing := ends - own_ends - {None, ""}:
        yield f"it does not stop at the end token {min(missing)!r}"
    # llama.cpp also stops at special tokens that it knows by their names.
    allowed = ends | (own.tokenizer.get_added_vocab().keys() - {own.tokenizer.eos_token})
    if extra := own_ends - allowed - {None}:
        yield f"it stops at {min(extra)!r}, which is none of the original's end tokens"


def _template_faults(old: Any, new: Any) -> Iterator[str]:
    own = chat_templates(new)
    for name, template in chat_templates(old).items():
        tools = None if name == "default" else _TOOLS
        if name not in own:
            yield f"it lacks the chat template {name!r}"
        elif any(
            _prompt(old, template, chat, tools) != _prompt(new, own[name], chat, tools)
            for chat in (_CHAT, _CHAT[1:])
        ):
            yield f"its chat template {name!r} writes other prompts than the original's"


def _prompt(tokenizer: Any, template: str, chat: list[dict[str, str]], tools: Any) -> str | None:
    try:
        return tokenizer.apply_chat_template(
            chat, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=True
        )
    except Exception:  # A template may raise anything, as some do for a system message.
        return None
