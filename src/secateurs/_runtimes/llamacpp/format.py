"""Writing `model.gguf`."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from secateurs._data.decoders import end_tokens, matrix_of, weight_keys
from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._runtimes.generation import Generator, GeneratorFormat, Weights
from secateurs._runtimes.llamacpp import architectures
from secateurs._runtimes.llamacpp.architectures import FileTensor
from secateurs._runtimes.llamacpp.packing import F16, TYPES, packed
from secateurs._runtimes.llamacpp.session import open_gguf
from secateurs._runtimes.llamacpp.vocabulary import add_vocabulary, find_splitting, pieces_of
from secateurs._runtimes.target import Target

FILE_NAME = "model.gguf"


class GgufFormat(GeneratorFormat):
    file_name, float_type, types, renumbers_tokens = FILE_NAME, F16, TYPES, True

    def __init__(self, model: Any, tokenizer: Any, target: Target) -> None:
        """Without a tokenizer, the files can only be timed."""
        optional("llama_cpp")
        if hasattr(model.get_output_embeddings(), "column_of_token"):
            raise SecateursError(
                "GGUF cannot hold a model that maps the original ids onto a cut vocabulary. Start "
                "from the whole vocabulary, and name that method together with this target."
            )
        list(architectures.tensors_of(model))
        self.holds_uneven_widths = architectures.holds_uneven_widths(model)
        rows = len(model.get_input_embeddings().weight)
        self._target, self._splitting = target, tokenizer and find_splitting(tokenizer, rows)
        self._pieces = pieces_of(tokenizer, rows) if tokenizer else []
        self._ends = [
            self._pieces[n] for n in end_tokens(model, tokenizer) if n < len(self._pieces)
        ]

    def write(self, model: Any, tokenizer: Any, weights: Weights, folder: Path) -> None:
        gguf, keys = optional("gguf"), weight_keys(model)
        name = architectures.architecture_of(model)
        writer = gguf.GGUFWriter(folder / FILE_NAME, name)
        writer.add_name(Path(model.config.name_or_path or name).name)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architectures.add_settings(writer, model)
        if self._splitting:
            rows, ends = len(model.get_input_embeddings().weight), self._ends
            add_vocabulary(
                writer, tokenizer, self._splitting, rows, tokenizer.convert_tokens_to_ids(ends)
            )
        else:
            writer.add_tokenizer_model("no_vocab")

        # The header lists every tensor before any data, and only one is to be in memory at a time.
        tensors, counts = [*architectures.tensors_of(model)], Counter[str]()
        for each in tensors:
            shape, kind = each.values.shape, "F32"
            if each.module is not None:
                rounded, shape = weights(keys[each.module]), matrix_of(each.module).shape
                kind = (rounded.type if rounded else F16).name
            block, size = gguf.GGML_QUANT_SIZES[stored := gguf.GGMLQuantizationType[kind]]
            writer.add_tensor_info(
                each.name, shape, np.float32, shape.numel() // block * size, stored
            )
            counts[kind] += shape.numel()
        most = f"MOSTLY_{counts.most_common(1)[0][0]}"
        kinds = gguf.LlamaFileType.__members__
        writer.add_file_type(kinds.get(most) or kinds.get(f"{most}_M") or kinds["MOSTLY_F16"])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for each in tensors:
                writer.write_tensor_data(_data(each, weights, keys))
        finally:
            writer.close()

    def open(self, folder: Path) -> Generator:
        return open_gguf(folder / FILE_NAME, self._target.threads, self._pieces)


def _data(tensor: FileTensor, weights: Weights, keys: dict[Any, str]) -> np.ndarray:
    if tensor.module is None:
        return tensor.values[tensor.rows].float().cpu().numpy()
    if rounded := weights(keys[tensor.module]):
        return packed(rounded.rows(tensor.rows)).numpy()
    return matrix_of(tensor.module)[tensor.rows].half().cpu().contiguous().numpy()
