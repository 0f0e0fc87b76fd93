"""A digest of models, tensors, functions and settings that is the same in every process."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._data.models import named_tensors

_MAX_DEPTH = 12  # a function's closure may hold the function


def fingerprint(values: Iterable[Any]) -> str:
    """Return a hash of the values' contents, which does not depend on their addresses."""
    digest = hashlib.sha256()
    for value in values:
        for piece in _pieces(value, _MAX_DEPTH):
            digest.update(piece)
    return digest.hexdigest()[:32]


def _pieces(value: Any, depth: int) -> Iterator[Any]:
    parts: Iterable[Any] = ()
    if isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense().flatten().contiguous()
        yield dense.view(torch.uint8).numpy().data if dense.numel() else b""
        parts = str(value.dtype), value.shape
    elif isinstance(value, np.ndarray):
        parts = (value.tolist(),) if value.dtype.hasobject else (value.tobytes(), value.shape)
    elif isinstance(value, nn.Module):
        parts = repr(value), named_tensors(value)
    elif isinstance(value, FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, closure
    elif isinstance(value, MethodType):
        parts = value.__func__, value.__self__
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_consts, value.co_names
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, tuple | list):
        parts = value
    else:
        yield re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).encode()
    for part in parts if depth else ():
        yield from _pieces(part, depth - 1)
    yield b";"
