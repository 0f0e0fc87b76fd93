"""Finding and setting the integers that a module stores in attributes, sequences and configs.

An address is a dotted path from the model, as in `blocks.0.attn.num_heads` or `head.splits.1`. It
is followed through instance dictionaries only, so that it cannot leave the model or run code.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import Tensor, nn

_LONGEST_SEQUENCE = 16
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Integer:
    """One integer that a module stores, and where it is."""

    address: str
    value: int
    name: str  # as the module's code spells it
    sequence: str | None  # the address of the tuple or list that holds it


class Integers:
    """Finds each module's integers. A config that modules share has one address."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._addresses: dict[int, str] = {}
        self._shared: set[str] = set()
        self._found: dict[str, list[Integer]] = {}

    def of(self, path: str) -> list[Integer]:
        if path not in self._found:
            self._found[path] = list(self._within(self._model.get_submodule(path), path, "", 2))
        return self._found[path]

    def is_shared(self, address: str) -> bool:
        """Whether several of the modules that were searched so far reach this address."""
        return any(address.startswith(f"{holder}.") for holder in self._shared)

    def _within(self, holder: Any, address: str, name: str, depth: int) -> Iterator[Integer]:
        in_sequence = isinstance(holder, tuple | list)
        if not isinstance(holder, tuple):
            own, address = address, self._addresses.setdefault(id(holder), address)
            if own != address:
                self._shared.add(address)
        for key, entry in _entries(holder).items():
            inner, written = f"{address}.{key}".lstrip("."), name if in_sequence else key
            if type(entry) is int:
                yield Integer(inner, entry, written, address if in_sequence else None)
            elif depth and not isinstance(entry, nn.Module):
                yield from self._within(entry, inner, written, depth - 1)


def _entries(holder: Any) -> dict[str, Any]:
    if isinstance(holder, tuple | list):
        return {str(n): entry for n, entry in enumerate(holder[:_LONGEST_SEQUENCE])}
    if isinstance(holder, nn.Module):
        return {key: entry for key, entry in vars(holder).items() if key not in _MODULE_INTERNALS}
    # Copies of a model share its classes, functions and enums, which must therefore not change.
    if callable(holder) or isinstance(holder, Tensor | Enum):
        return {}
    entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    return {
        k: v for k, v in entries.items() if isinstance(k, str) and k.isidentifier() and k[0] != "_"
    }


def entries_within(holder: Any, address: str, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Yield every entry of a config, with its address."""
    for key, entry in _entries(holder).items():
        yield f"{address}.{key}", entry
        if depth:
            yield from entries_within(entry, f"{address}.{key}", depth - 1)


def set_integer(model: nn.Module, address: str, value: int) -> None:
    """Set the integer at an address. Raises KeyError unless an integer or None is there."""
    _replace(model, address.split("."), value)


def _replace(holder: Any, keys: list[str], value: int) -> Any:
    if not keys:
        if holder is not None and type(holder) is not int:
            raise KeyError("not an integer")
        return value
    key, *rest = keys
    if isinstance(holder, nn.Module) and key in holder._modules:
        _replace(holder._modules[key], rest, value)
        return holder
    entry = _replace(_entries(holder)[key], rest, value)
    if isinstance(holder, tuple):
        items = [*holder[: int(key)], entry, *holder[int(key) + 1 :]]
        return type(holder)(*items) if hasattr(holder, "_fields") else type(holder)(items)
    if isinstance(holder, list):
        holder[int(key)] = entry
    else:
        (holder if isinstance(holder, dict) else vars(holder))[key] = entry
    return holder
