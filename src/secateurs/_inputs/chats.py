"""Conversations, from rows with `messages` or with a prompt and an answer."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from secateurs._errors import SecateursError, summarise
from secateurs._inputs.files.table import Row, Table, listed, name_key

Messages = list[dict[str, Any]]

_CONVERSATIONS = ("messages", "conversations", "conversation", "chat")
_PROMPTS = ("prompt", "instruction", "question", "query", "input", "user")
_ANSWERS = ("response", "answer", "completion", "output", "assistant", "chosen")
_CONTEXTS = ("context", "input")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_ROLES |= {name: name for name in ("system", "user", "assistant", "tool")}


def chat_columns(names: Iterable[Any]) -> list[str]:
    """Return the column of conversations, or those of the prompt, its context and the answer."""
    columns = {name_key(str(name)): name for name in names}

    def first(choices: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
        return [columns[x] for x in choices if x in columns and columns[x] not in taken][:1]

    prompt, answer = first(_PROMPTS), first(_ANSWERS)
    return first(_CONVERSATIONS) or (
        prompt and answer and prompt + first(_CONTEXTS, prompt) + answer
    )


def as_messages(location: str, cells: Sequence[Any]) -> Messages:
    """Return the conversation in a row, given its cells in the `chat_columns`."""
    if len(cells) > 1:
        *parts, answer = ("" if each is None else str(each) for each in cells)
        prompt = "\n\n".join(filter(None, parts))
        return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    turns = cells[0].tolist() if hasattr(cells[0], "tolist") else cells[0]
    if isinstance(turns, str):  # as a CSV file holds a list
        with suppress(ValueError, RecursionError):
            turns = json.loads(turns)
    if not is_conversation(turns):
        raise SecateursError(
            f"{location} needs a list of messages, each with a 'role' and a 'content', but has "
            f"{str(turns)[:60]!r}."
        )
    return [_as_message(each) for each in turns]


def _as_message(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Give a message the usual keys and role names, and "" for a missing text.

    A chat template compares roles letter by letter, and would write a missing text as "None".
    """
    if "role" not in turn:
        turn = {"role": turn["from"], "content": turn["value"]}
    role = _ROLES.get(name_key(str(turn["role"])), turn["role"])
    return {**turn, "role": role, "content": "" if turn["content"] is None else turn["content"]}


def is_conversation(turns: Any) -> bool:
    def is_message(turn: Any) -> bool:
        keys = {*turn} if isinstance(turn, Mapping) else set()
        return keys >= {"role", "content"} or keys >= {"from", "value"}

    return isinstance(turns, list | tuple) and bool(turns) and all(map(is_message, turns))


def rendered(location: str, messages: Messages, tokenizer: Any, as_prompt: bool = False) -> str:
    """Apply the chat template. A model without one reads the turns as paragraphs."""
    if not tokenizer.chat_template:
        return "\n\n".join([*(str(each["content"]) for each in messages), *[""] * as_prompt])
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=as_prompt
        )
    except Exception as error:  # A template may raise anything.
        roles = listed(each["role"] for each in messages)
        raise SecateursError(
            f"The chat template refuses {location}, whose roles are {roles} ({summarise(error)})."
        ) from error


def with_rendered_chats(table: Table, tokenizer: Any) -> Table:
    """Return a table of chats as one column of text, and any other table as it is."""
    if not (columns := chat_columns(table.columns)):
        return table

    def read(_: Sequence[str]) -> Iterator[Row]:
        for location, cells in table.rows(columns):
            yield location, [rendered(location, as_messages(location, cells), tokenizer)]

    return Table(table.path, ["text"], read)


def as_conversation(location: str, example: Any) -> Messages | None:
    """Read an example that is passed from Python, if it is a chat."""
    if isinstance(example, Mapping) and (columns := chat_columns(example)):
        return as_messages(location, [example[name] for name in columns])
    return as_messages(location, [example]) if is_conversation(example) else None
