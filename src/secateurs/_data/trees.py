"""Finding and replacing tensors in tuples, lists, mappings, dataclasses and distributions."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from secateurs._data.distributions import arguments

Path = tuple[str | int, ...]


def _children(tree: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(tree, Mapping):
        return tree.items()
    if isinstance(tree, tuple | list):
        return zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return arguments(tree).items() if isinstance(tree, Distribution) else ()


def located(tree: Any, kind: Any = Tensor, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield every instance of `kind` in the tree, with the keys that lead to it."""
    if isinstance(tree, kind):
        yield path, tree
    else:
        for key, child in _children(tree):
            yield from located(child, kind, (*path, key))


def tensors(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in located(tree)]


def mapped(function: Callable[[Any], Any], tree: Any, kind: Any = Tensor) -> Any:
    """Return a copy of the tree with `function` applied to every instance of `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    children = {key: mapped(function, child, kind) for key, child in _children(tree)}
    if not children:
        return tree
    if isinstance(tree, tuple | list):
        values = list(children.values())
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if isinstance(tree, Distribution):
        return type(tree)(**children)
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return children
    rebuilt = copy.copy(tree)
    for key, child in children.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt


def refilled(tree: Any, replacements: Iterable[Any], kind: Any = Tensor) -> Any:
    """Return a copy of the tree with its instances of `kind` replaced in order."""
    remaining = iter(replacements)
    return mapped(lambda _: next(remaining), tree, kind)
