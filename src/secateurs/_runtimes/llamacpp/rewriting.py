"""Any GGUF file's matrices: finding them in llama.cpp's graph, watching and replacing them."""

import ctypes
import hashlib
import re
import struct
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from secateurs._errors import SecateursError, summarise
from secateurs._extras import optional
from secateurs._fit.weight_types import WeightType
from secateurs._runtimes.generation import Generator
from secateurs._runtimes.llamacpp.ggml import Node
from secateurs._runtimes.llamacpp.packing import FILE_NAME, file_type, packed, stored_size
from secateurs._runtimes.llamacpp.session import LlamaGenerator, Observer
from secateurs._runtimes.llamacpp.trial import parts_of
from secateurs._runtimes.stored import Parts, Product, StoredMatrix

_LOOKUP, _PRODUCT, _BY_EXPERTS = "GET_ROWS", "MUL_MAT", "MUL_MAT_ID"
_ROUTER = "ffn_gate_inp"  # An error there picks other experts, and its weights are few.
_OUTDATED = re.compile(r"GGUF\.|split\.|general\.(file_type|quantization_version)$")


class GgufWeights:
    def __init__(self, file: Path, threads: int | None) -> None:
        self.file, self._threads, self._gguf = file, threads, optional("gguf")
        self._parts = parts_of(file)
        try:
            readers = [*map(self._gguf.GGUFReader, self._parts)]
        except (KeyError, ValueError) as error:
            raise SecateursError(
                f"The package gguf cannot read '{file}' ({summarise(error)}). Upgrade it, or start "
                "from the model's 16-bit file."
            ) from error
        self._tensors = {each.name: each for reader in readers for each in reader.tensors}
        self._alignment = int(readers[0].alignment)
        fields = (each for name, each in readers[0].fields.items() if not _OUTDATED.match(name))
        self._metadata = [b"".join(part.tobytes() for part in each.parts) for each in fields]
        self.size = sum(each.stat().st_size for each in self._parts)
        self.parameters = sum(int(each.n_elements) for each in self._tensors.values())
        self.matrices: Mapping[str, StoredMatrix] = self._find_matrices()

    def digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(b"".join(self._metadata))
        for tensor in self._tensors.values():
            digest.update(tensor.data.data)
        return digest.hexdigest()

    def read(self, key: str, rows: slice | Tensor) -> Tensor:
        data, kind = self._tensors[key].data, self._tensors[key].tensor_type
        stored = data.reshape(-1, data.shape[-1])[rows if isinstance(rows, slice) else rows.numpy()]
        return torch.tensor(self._gguf.quants.dequantize(stored, kind), dtype=torch.float32)

    def watched(self, keys: Collection[str], watch: Callable[[Product], object]) -> Generator:
        def wants(node: Node) -> bool:
            return bool(node.src[0]) and _name_of(node.src[0].contents) in keys

        def see(node: Node) -> None:
            if all(node.ne):  # The last block computes only the rows that are asked for.
                watch(_product(node))

        return LlamaGenerator(self.file, self._threads, Observer(wants, see))

    def sample(self, start: list[int], count: int, length: int) -> list[list[int]]:
        return LlamaGenerator(self.file, self._threads).sample(start, count, length)

    def write(self, types: Mapping[str, WeightType], parts: Parts, folder: Path) -> None:
        gguf, offset, entries, counts = self._gguf, 0, [], Counter[str]()
        for name, tensor in self._tensors.items():
            kind = (
                gguf.GGMLQuantizationType[types[name].name] if name in types else tensor.tensor_type
            )
            shape = tensor.shape.tolist()
            entries += [
                _text(name),
                struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset),
            ]
            offset += (size := stored_size(kind.name, tensor.n_elements)) + -size % self._alignment
            counts[kind.name] += tensor.n_elements
        own = {"file_type": file_type(counts), "quantization_version": gguf.GGML_QUANT_VERSION}
        metadata = self._metadata + [
            _text(f"general.{name}") + struct.pack("<II", gguf.GGUFValueType.UINT32, value)
            for name, value in own.items()
        ]
        start = gguf.GGUF_MAGIC, gguf.GGUF_VERSION, len(self._tensors), len(metadata)
        with (folder / FILE_NAME).open("wb") as stream:
            stream.writelines([struct.pack("<IIQQ", *start), *metadata, *entries])
            for name, tensor in self._tensors.items():
                stream.write(bytes(-stream.tell() % self._alignment))
                arrays = (
                    (packed(x).numpy() for x in parts(name)) if name in types else [tensor.data]
                )
                stream.writelines(each.data for each in arrays)
            stream.write(bytes(-stream.tell() % self._alignment))

    def _find_matrices(self) -> dict[str, StoredMatrix]:
        """Read two tokens, and see what the graph does with each tensor."""
        found, others, sources = dict[str, StoredMatrix](), set[str](), dict[int, str]()

        def look(node: Node) -> bool:
            node.require_known_layout()
            names = [_name_of(each.contents) if each else "" for each in node.src]
            is_batched = (
                node.operator != _BY_EXPERTS and names[0] and node.src[0].contents.ne[2] > 1
            )
            if node.operator not in (_LOOKUP, _PRODUCT, _BY_EXPERTS) or is_batched:
                others.add(names[0])
            elif (key := names[0]) in self._tensors:
                matrix = found.get(key) or self._matrix(self._tensors[key])
                if node.operator == _LOOKUP:
                    found[key] = replace(matrix, is_table=True)
                else:
                    source = sources.setdefault(ctypes.addressof(node.src[1].contents), key)
                    used = node.src[2].contents.ne[0] if node.operator == _BY_EXPERTS else 1
                    found[key] = replace(matrix, source=matrix.source or source, used=used)
            others.update(names[1:])
            return False

        LlamaGenerator(self.file, self._threads, Observer(look, id)).logits([0, 0], {})
        kept = {key: x for key, x in found.items() if key not in others and _ROUTER not in key}
        firsts = {x.source: key for key, x in reversed(kept.items()) if x.source}
        return {key: replace(x, source=firsts.get(x.source or "")) for key, x in kept.items()}

    @staticmethod
    def _matrix(tensor: Any) -> StoredMatrix:
        columns, rows, experts = [*tensor.shape.tolist(), 1, 1][:3]
        kind = WeightType(tensor.tensor_type.name, 8 * tensor.n_bytes / tensor.n_elements)
        return StoredMatrix(experts, rows, columns, kind)


def _name_of(node: Node) -> str:
    return node.name.decode(errors="replace")


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data


def _product(node: Node) -> Product:
    key, outputs = _name_of(node.src[0].contents), node.values()
    if node.operator == _LOOKUP:
        return Product(key, outputs)
    inputs, experts = node.src[1].contents.values(), None
    if node.operator == _BY_EXPERTS:
        chosen = node.src[2].contents.values().flatten()
        experts = chosen if len(chosen) == inputs.shape[:-1].numel() else None
    return Product(key, outputs, inputs.flatten(0, -2), experts)
