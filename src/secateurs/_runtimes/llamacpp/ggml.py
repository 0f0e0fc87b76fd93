"""ggml, the tensor library under llama.cpp: its graphs' nodes, and its own quantizer."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from secateurs._errors import SecateursError
from secateurs._extras import optional

_DTYPES = {0: torch.float32, 1: torch.float16, 26: torch.int32, 30: torch.bfloat16}


class Node(ctypes.Structure):
    """`ggml_tensor`, up to its name. Its axes are listed from the innermost on."""

    @property
    def operator(self) -> str:
        return library().ggml_op_name(self.op).decode()

    def require_known_layout(self) -> None:
        address = ctypes.addressof(self)
        if library().ggml_get_name(address) != address + Node.name.offset:
            raise SecateursError(
                f"llama-cpp-python {optional('llama_cpp').__version__} lays out its tensors in a "
                "way that secateurs does not know. Install an earlier version, such as 0.3.38."
            )

    def values(self) -> Tensor:
        """Return a view of the node's memory."""
        dtype, shape, strides = _DTYPES[self.type], self.ne[::-1], self.nb[::-1]
        size = sum((n - 1) * each for n, each in zip(shape, strides, strict=True)) + dtype.itemsize
        memory = torch.frombuffer((c_char * size).from_address(self.data), dtype=dtype)
        return memory.as_strided(shape, [each // dtype.itemsize for each in strides])


Node._fields_ = [
    *(("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4)),
    *(("op", c_int), ("op_params", c_int * 16), ("flags", c_int), ("src", POINTER(Node) * 10)),
    *(("view_src", c_void_p), ("view_offs", c_size_t), ("data", c_void_p), ("name", c_char * 64)),
]


@cache
def library() -> Any:
    folder = optional("llama_cpp._ggml").libggml_base_path
    loaded = optional("llama_cpp._ctypes_extensions").load_shared_library("ggml-base", folder)
    loaded.ggml_op_name.restype = c_char_p
    loaded.ggml_get_name.argtypes, loaded.ggml_get_name.restype = [c_void_p], c_void_p
    loaded.ggml_quantize_chunk.argtypes = [c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p]
    return loaded


@dataclass(frozen=True)
class GgmlCodec:
    """A type whose blocks are indices into a codebook, which ggml searches."""

    name: str

    def encode(self, matrix: Tensor, importance: Tensor) -> Tensor:
        gguf, (rows, columns) = optional("gguf"), matrix.shape
        block, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[self.name]]
        weights = (importance / importance.mean().clamp_min(1e-30)).float().clamp_min(1e-6)
        stored = torch.empty(rows, columns // block * size, dtype=torch.uint8)

        def encode_part(part: Tensor, codes: Tensor) -> None:
            places = part.data_ptr(), codes.data_ptr()
            library().ggml_quantize_chunk(kind, *places, 0, len(part), columns, weights.data_ptr())

        with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
            parts = matrix.float().contiguous().chunk(threads)
            list(pool.map(encode_part, parts, stored.chunk(threads)))
        return stored

    def decode(self, stored: Tensor) -> Tensor:
        gguf = optional("gguf")
        kind = gguf.GGMLQuantizationType[self.name]
        return torch.from_numpy(gguf.quants.dequantize(stored.contiguous().numpy(), kind))
