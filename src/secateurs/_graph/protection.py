"""Resolving `protect=` to the names of tensors."""

from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from secateurs._data.models import all_names, named_tensors, unwrapped
from secateurs._errors import SecateursError, option

Protect = nn.Module | str | Iterable[nn.Module | str] | None


def protected_names(protect: Protect, given: nn.Module, plain_model: nn.Module) -> set[str]:
    """Return the names of the protected tensors. Modules in `protect` belong to `given`."""
    if protect is None:
        return set()
    single = isinstance(protect, nn.Module | str) or not isinstance(protect, Iterable)
    entries: list[Any] = [protect] if single else list(protect)  # type: ignore[arg-type]
    paths = {
        id(module): ".".join(part for part in path.split(".") if part != "_orig_mod")
        for path, module in unwrapped(given).named_modules()
    }
    tensors = all_names(plain_model)
    modules = [path for path, _ in plain_model.named_modules(remove_duplicate=False)]
    chosen: list[str] = []
    for entry in entries:
        if isinstance(entry, nn.Module) and id(unwrapped(entry)) in paths:
            chosen.append(paths[id(unwrapped(entry))])
        elif isinstance(entry, str):
            matches = [name for name in (*modules, *tensors) if fnmatchcase(name, entry)]
            for path, module in plain_model.named_modules():  # those of an ONNX file's nodes
                matches += [
                    path for x in getattr(module, "onnx_names", ()) if fnmatchcase(x, entry)
                ]
            if not matches:
                hint = "".join(
                    f" Did you mean '{n}'?" for n in get_close_matches(entry, modules, 1)
                )
                raise SecateursError(
                    f"{option('protect', entry)} matches no module or tensor.{hint}"
                )
            chosen += matches
        else:
            raise SecateursError(
                "protect takes name patterns and modules of this very model, "
                f"but got a {type(entry).__name__} that is neither."
            )
    prefixes = tuple(f"{name}." if name else "" for name in chosen)
    ids = {id(tensor) for name, tensor in tensors.items() if f"{name}.".startswith(prefixes)}
    return {name for name, tensor in named_tensors(plain_model).items() if id(tensor) in ids}
