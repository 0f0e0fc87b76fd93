"""The checksum in a weights file's metadata, by which `load` notices corrupt weights."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

CHECKSUM_KEY = "secateurs_sha256"


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the names, types, shapes and bytes of contiguous CPU tensors."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            flat = tensor.as_strided([tensor.numel()], [1])
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
