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
    spellings = [(name, name) for name in (*modules, *tensors)]
    for path, module in plain_model.named_modules():  # an ONNX node also has the file's names
        spellings += [(name, path) for name in getattr(module, "onnx_names", ())]
    chosen: list[str] = []
    for entry in entries:
        if isinstance(entry, nn.Module) and id(unwrapped(entry)) in paths:
            chosen.append(paths[id(unwrapped(entry))])
        elif isinstance(entry, str):
            matches = [path for name, path in spellings if fnmatchcase(name, entry)]
            if not matches:
                near = get_close_matches(entry, modules, 1)
                hint = f" Did you mean '{near[0]}'?" if near else ""
                message = f"{option('protect', entry)} matches no module or tensor.{hint}"
                raise SecateursError(message)
            chosen += matches
        else:
            raise SecateursError(
                "protect takes name patterns and modules of this very model, "
                f"but got a {type(entry).__name__} that is neither."
            )
    prefixes = tuple(f"{name}." if name else "" for name in chosen)
    ids = {id(tensor) for name, tensor in tensors.items() if f"{name}.".startswith(prefixes)}
    return {name for name, tensor in named_tensors(plain_model).items() if id(tensor) in ids}
