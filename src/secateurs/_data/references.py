"""Deep copies in which hooks and other functions refer to the copy, and not to the original.

`copy.deepcopy` shares functions. A hook such as `lambda m, i, out: self.features.append(out)`
would then write to the original while the copy reads its own, stale list.
"""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

_NEVER_COPIED = (type(None), int, float, str, bytes, type, ModuleType, Enum)


def parts_of(root: Any) -> dict[int, Any]:
    """Return everything that an object holds, by id, without looking inside functions."""
    return _reachable(root, lambda each: _items(each) or _attributes(each))


def rebound_copy(root: Any, memo: dict[int, Any]) -> Any:
    """Deep-copy an object, along with those of its functions that refer to any part of it."""
    parts = parts_of(root)
    if not any(type(part) in (FunctionType, BuiltinMethodType) for part in parts.values()):
        return copy.deepcopy(root, memo)
    state = {key for key, part in parts.items() if not isinstance(part, FunctionType | tuple)}

    def referents(each: Any) -> list[Any]:
        if id(each) in state and not isinstance(each, partial | MethodType | BuiltinMethodType):
            return []
        if isinstance(each, FunctionType):
            named = [value for value in _globals(each).values() if id(value) in state]
            return [*_captured(each), *named]
        return [each.__self__] if isinstance(each, BuiltinMethodType) else _items(each)

    def refers_to_root(each: Any) -> bool:
        return any(
            key in state and not isinstance(part, partial | MethodType | BuiltinMethodType)
            for key, part in _reachable(each, referents).items()
        )

    def copied(each: Any) -> Any:
        if not refers_to_root(each):
            return each
        if isinstance(each, BuiltinMethodType):
            return getattr(copied(each.__self__), each.__name__)
        if isinstance(each, MethodType):
            return MethodType(copied(each.__func__), copy.deepcopy(each.__self__, memo))
        return copy.deepcopy(each, memo)

    held = [part for part in parts.values() if isinstance(part, FunctionType)]
    functions = [
        each
        for each in _reachable(held, referents).values()
        if isinstance(each, FunctionType) and refers_to_root(each)
    ]
    # The new functions must exist before the copy does, so their cells are filled afterwards.
    cells: dict[int, CellType] = {}
    for function in functions:
        closure = tuple(
            cells.setdefault(id(cell), CellType()) if refers_to_root(_contents(cell)) else cell
            for cell in function.__closure__ or ()
        )
        has_own_globals = not state.isdisjoint(map(id, _globals(function).values()))
        scope = dict(function.__globals__) if has_own_globals else function.__globals__
        memo[id(function)] = FunctionType(function.__code__, scope, None, None, closure)
    duplicate = copy.deepcopy(root, memo)
    for function in functions:
        _fill(memo[id(function)], function, copied, state)
    # deepcopy also shares built-in methods, and the function inside a bound method.
    methods = {
        (id(part.__func__), id(memo.get(id(part.__self__)))): part
        for part in parts.values()
        if isinstance(part, MethodType) and id(part.__func__) in memo
    }
    if methods or any(isinstance(part, BuiltinMethodType) for part in parts.values()):
        for holder in parts_of(duplicate).values():
            if isinstance(holder, dict) and id(holder) not in parts:
                for key, entry in list(holder.items()):
                    if isinstance(entry, MethodType):
                        entry = methods.get((id(entry.__func__), id(entry.__self__)))
                    if isinstance(entry, MethodType | BuiltinMethodType):
                        holder[key] = copied(entry)
    return duplicate


def _fill(new: Any, old: FunctionType, copied: Callable[[Any], Any], state: set[int]) -> None:
    for new_cell, old_cell in zip(new.__closure__ or (), old.__closure__ or (), strict=True):
        if new_cell is not old_cell:
            new_cell.cell_contents = copied(old_cell.cell_contents)
    for name, value in _globals(old).items():
        if id(value) in state:
            new.__globals__[name] = copied(value)
    new.__defaults__ = tuple(map(copied, old.__defaults__ or ()))
    new.__kwdefaults__ = {name: copied(value) for name, value in (old.__kwdefaults__ or {}).items()}
    vars(new).update({name: copied(value) for name, value in vars(old).items()})


def _reachable(root: Any, children: Callable[[Any], Iterable[Any]]) -> dict[int, Any]:
    found, waiting = {}, [root]
    while waiting:
        if not isinstance(each := waiting.pop(), _NEVER_COPIED) and id(each) not in found:
            found[id(each)] = each
            waiting += children(each)
    return found


def _items(holder: Any) -> list[Any]:
    if isinstance(holder, dict):
        return list(holder.values())
    if isinstance(holder, partial):
        return [holder.func, holder.args, holder.keywords]
    if isinstance(holder, MethodType):
        return [holder.__func__, holder.__self__]
    return list(holder) if isinstance(holder, list | tuple | set) else []


def _attributes(holder: Any) -> list[Any]:
    """Return an object's `__dict__`, unless it copies itself in its own way, as a logger does."""
    if isinstance(holder, dict | FunctionType | Tensor):
        return []
    is_plain = type(holder).__reduce__ is object.__reduce__
    return [vars(holder)] if is_plain and hasattr(holder, "__dict__") else []


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # a variable that was never assigned
        return cell.cell_contents


def _captured(function: FunctionType) -> list[Any]:
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*map(_contents, function.__closure__ or ()), *defaults]


def _globals(function: FunctionType) -> dict[str, Any]:
    names = function.__globals__.keys() & function.__code__.co_names
    return {name: function.__globals__[name] for name in names}
