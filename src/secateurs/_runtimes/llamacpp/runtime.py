"""llama.cpp as a runtime, and the writing of `model.gguf`."""

from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from secateurs._data.decoders import end_tokens, first_token, matrix_of, weight_keys, within_window
from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._runtimes.generation import (
    CHAT,
    Generator,
    GeneratorFile,
    Source,
    TokenSettings,
    Weights,
    Writer,
    example_prompts,
)
from secateurs._runtimes.llamacpp import architectures
from secateurs._runtimes.llamacpp.architectures import FileTensor
from secateurs._runtimes.llamacpp.packing import (
    F16,
    FILE_NAME,
    TYPES,
    file_type,
    packed,
    stored_size,
)
from secateurs._runtimes.llamacpp.rewriting import GgufWeights
from secateurs._runtimes.llamacpp.session import GgufModel, has_amx, open_gguf
from secateurs._runtimes.llamacpp.trial import parts_of, require_runnable
from secateurs._runtimes.llamacpp.vocabulary import (
    add_special_tokens,
    add_vocabulary,
    find_splitting,
    pieces_of,
)
from secateurs._runtimes.saving import Usage
from secateurs._runtimes.stored import RewritingRuntime
from secateurs._runtimes.target import Target
from secateurs._runtimes.tokenization import chat_templates

_RUN = """from llama_cpp import Llama

model = Llama(f"{{folder}}/model.gguf", n_ctx={context}, verbose=False)
outputs = model{call}, max_tokens={most}{sampling})
answer = outputs["choices"][0]{text}"""
_README_CONTEXT, _README_TOKENS = 4096, 128
# llama-cpp-python does not read the file's sampling settings, and has other names for these.
_KEYWORDS = {"temp": "temperature", "penalty_repeat": "repeat_penalty"}
_KEYWORDS |= {name: name for name in ("top_p", "min_p", "top_k")}


class LlamaCppRuntime(RewritingRuntime):
    file_names, float_type, types = (FILE_NAME,), F16, TYPES
    renumbers_tokens = needs_tokenizer = True

    def __init__(self, target: Target) -> None:
        optional("llama_cpp")
        super().__init__(target)

    def writer(self, model: Any, tokenizer: Any, source: Source) -> Writer:
        return _GgufWriter(model, tokenizer)

    def generator(self, file: Path, tokens: TokenSettings | None) -> Generator:
        return open_gguf(file, self.target.threads, _pieces(tokens))

    def require_runnable(self, file: Path) -> None:
        require_runnable(file)

    def stored_weights(self, file: Path) -> GgufWeights:
        return GgufWeights(file, self.target.threads)

    def open(self, file: Path, tokens: TokenSettings | None = None) -> GeneratorFile:
        loaded, pieces = GgufModel(file), _pieces(tokens)
        own = loaded.pieces if pieces else []
        # A file may lack some of the original's tokens. Its spare rows have names of its own.
        same = (
            sum(map(str.__eq__, own, pieces))
            if len(own) >= len(pieces)
            else len({*own} & {*pieces})
        )
        if same < 0.9 * min(len(own), len(pieces)):
            raise SecateursError(
                f"'{file}' has another vocabulary than the original, so the two cannot be compared."
            )
        opener = partial(self.generator, file, tokens)
        return GeneratorFile(
            opener, sum(x.stat().st_size for x in parts_of(file)), loaded.parameters
        )

    def vocabulary(self, file: Path) -> TokenSettings:
        if not (loaded := GgufModel(file)).pieces:
            raise SecateursError(f"'{file}' holds no tokenizer.")
        return TokenSettings(loaded, loaded.size, loaded.context_length, loaded.end_tokens)

    def context_length(self, model: Any) -> int | None:
        """The architectures that are written have no sliding window."""
        return within_window(model, super().context_length(model))

    def usage(self, model: Any, tokens: TokenSettings, folder: Path) -> Usage:
        words, call, text = "To continue the text `prompt`:", "(prompt", '["text"]'
        if "default" in chat_templates(tokens.tokenizer):
            words = "To answer the text `prompt`, through the model's chat template:"
            call, text = f".create_chat_completion({CHAT}", '["message"]["content"]'
        written, sampling = GgufModel(folder / FILE_NAME, only_tokenizer=True), ""
        for name, keyword in _KEYWORDS.items():
            with suppress(ValueError):  # Only a number goes into the code.
                value = written.setting(f"general.sampling.{name}") or ""
                sampling += f", {keyword}={(int if name == 'top_k' else float)(value)}"
        context = min(tokens.context_length or _README_CONTEXT, _README_CONTEXT)
        most = min(_README_TOKENS, context // 4)  # Past GPT-2's positions, llama.cpp aborts.
        code = _RUN.format(context=context, call=call, most=most, sampling=sampling, text=text)
        examples = [] if has_amx() else example_prompts(context)
        return Usage(words, code, ("llama-cpp-python",), examples)


def _pieces(tokens: TokenSettings | None) -> list[str]:
    if tokens is None or tokens.tokenizer is None:
        return []
    is_file = isinstance(tokens.tokenizer, GgufModel)
    return tokens.tokenizer.pieces if is_file else pieces_of(tokens.tokenizer, tokens.size)


class _GgufWriter:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        """Without a tokenizer, the files can only be timed."""
        if hasattr(model.get_output_embeddings(), "column_of_token"):
            raise SecateursError(
                "GGUF cannot hold a model that maps the original ids onto a cut vocabulary. Start "
                "from the whole vocabulary, and name that method together with this target."
            )
        list(architectures.tensors_of(model))
        self.holds_uneven_widths = architectures.holds_uneven_widths(model)
        rows = len(model.get_input_embeddings().weight)
        is_own = tokenizer is not None and not isinstance(tokenizer, GgufModel)
        self._splitting = find_splitting(tokenizer, rows) if is_own else None
        if is_own:
            pieces: dict[int | None, str] = dict(enumerate(pieces_of(tokenizer, rows)))
            self._ends = [pieces[n] for n in end_tokens(model, tokenizer) if n in pieces]
            self._first = pieces.get(first_token(model, tokenizer)) or next(iter(self._ends), None)

    def write(self, model: Any, tokenizer: Any, weights: Weights, folder: Path) -> None:
        gguf, keys = optional("gguf"), weight_keys(model)
        name = architectures.architecture_of(model)
        writer = gguf.GGUFWriter(folder / FILE_NAME, name)
        writer.add_name(Path(model.config.name_or_path or name).name)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architectures.add_settings(writer, model)
        for key, value in architectures.sampling_of(model).items():
            add = writer.add_int32 if isinstance(value, int) else writer.add_float32
            add(f"general.sampling.{key}", value)
        if self._splitting:
            rows = len(model.get_input_embeddings().weight)
            add_vocabulary(writer, tokenizer, self._splitting, rows)
            add_special_tokens(writer, tokenizer, rows, self._first, self._ends)
        else:
            writer.add_tokenizer_model("no_vocab")

        # The header lists every tensor before any data, and only one is to be in memory at a time.
        tensors, counts = [*architectures.tensors_of(model)], Counter[str]()
        for each in tensors:
            shape, kind = each.values.shape, "F32"
            if each.module is not None:
                rounded, shape = weights(keys[each.module]), matrix_of(each.module).shape
                kind = (rounded.type if rounded else F16).name
            size, stored = stored_size(kind, shape.numel()), gguf.GGMLQuantizationType[kind]
            writer.add_tensor_info(each.name, shape, np.float32, size, stored)
            counts[kind] += shape.numel()
        writer.add_file_type(file_type(counts))
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for each in tensors:
                writer.write_tensor_data(_data(each, weights, keys))
        finally:
            writer.close()


def _data(tensor: FileTensor, weights: Weights, keys: dict[Any, str]) -> np.ndarray:
    if tensor.module is None:
        return tensor.values[tensor.rows].float().cpu().numpy()
    if rounded := weights(keys[tensor.module]):
        return packed(rounded.rows(tensor.rows)).numpy()
    return matrix_of(tensor.module)[tensor.rows].half().cpu().contiguous().numpy()
