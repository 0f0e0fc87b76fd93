"""Running a GGUF file in llama.cpp, through the C interface that llama-cpp-python exposes."""

import ctypes
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._runtimes.generation import Generator, Source
from secateurs._runtimes.llamacpp.ggml import Node

_BATCH = 512
_TEMPLATE = b"tokenizer.chat_template"
_ADDED = "CONTROL", "USER_DEFINED", "UNKNOWN"  # the kinds of token that are never split
_BELOW_THE_LEAST = 10.0  # The logit of a token that a file lacks is so far below all of its own.


@contextmanager
def _library() -> Iterator[Any]:
    """Yield the library, without the hundreds of lines that it logs for each file."""
    library, logger = optional("llama_cpp"), logging.getLogger("llama-cpp-python")
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        library.llama_backend_init()
        yield library
    finally:
        logger.setLevel(level)


def has_amx() -> bool:
    """As GCC 12 compiles them, the AMX kernels end the process with an illegal instruction."""
    with _library() as library:
        return b"AMX_INT8 = 1" in library.llama_print_system_info()


def _freed(function: str, handle: Any, *kept_alive: Any) -> None:
    with _library() as library:
        getattr(library, function)(handle)


class GgufModel:
    """A loaded file, with the parts of a Hugging Face tokenizer's interface that we use."""

    def __init__(self, file: Path, only_tokenizer: bool = False, runs: bool = False) -> None:
        """Only a model that `runs` gets a second copy of its weights, laid out for the CPU."""
        with _library() as library:
            options = library.llama_model_default_params()
            options.n_gpu_layers, options.vocab_only = 0, only_tokenizer
            options.use_extra_bufts = runs and not has_amx()
            self.handle = library.llama_model_load_from_file(os.fsencode(file), options)
        if not self.handle:
            raise SecateursError(
                f"llama-cpp-python {library.__version__} cannot load this model as a GGUF file. "
                "It does not know its form, or has too little memory to run it."
            )
        weakref.finalize(self, _freed, "llama_model_free", self.handle)
        self.library, self._vocabulary = library, library.llama_model_get_vocab(self.handle)
        self.size = library.llama_vocab_n_tokens(self._vocabulary)
        self.context_length = library.llama_model_n_ctx_train(self.handle)
        self.parameters = library.llama_model_n_params(self.handle)
        self.bos_token_id = library.llama_vocab_bos(self._vocabulary)
        self.eos_token_id = library.llama_vocab_eos(self._vocabulary)

    @cached_property
    def pieces(self) -> list[str]:
        if not self.library.llama_vocab_type(self._vocabulary):
            return []
        texts = (self.library.llama_vocab_get_text(self._vocabulary, n) for n in range(self.size))
        return [each.decode(errors="replace") for each in texts]

    @cached_property
    def end_tokens(self) -> list[int]:
        return [n for n in range(self.size) if self.library.llama_vocab_is_eog(self._vocabulary, n)]

    @property
    def eos_token(self) -> str:
        return self.convert_ids_to_tokens([self.eos_token_id])[0]

    @cached_property
    def chat_template(self) -> dict[str, str]:
        templates, key = {}, ctypes.create_string_buffer(256)
        for number in range(self.library.llama_model_meta_count(self.handle)):
            self.library.llama_model_meta_key_by_index(self.handle, number, key, len(key))
            if key.value.startswith(_TEMPLATE):
                name = key.value.removeprefix(_TEMPLATE)[1:] or None
                templates[name or b"default"] = self.library.llama_model_chat_template(
                    self.handle, name
                )
        decode = partial(bytes.decode, errors="replace")
        return {decode(name): decode(text) for name, text in templates.items() if text}

    def setting(self, key: str) -> str | None:
        text = ctypes.create_string_buffer(64)
        length = self.library.llama_model_meta_val_str(self.handle, key.encode(), text, len(text))
        return text.value.decode(errors="replace") if length >= 0 else None

    def get_vocab(self) -> dict[str, int]:
        return self._with_attribute(~self.library.LLAMA_TOKEN_ATTR_UNUSED)

    def get_added_vocab(self) -> dict[str, int]:
        kinds = (getattr(self.library, f"LLAMA_TOKEN_ATTR_{x}") for x in _ADDED)
        return self._with_attribute(sum(kinds))

    def _with_attribute(self, flags: int) -> dict[str, int]:
        of = partial(self.library.llama_vocab_get_attr, self._vocabulary)
        return {piece: number for number, piece in enumerate(self.pieces) if of(number) & flags}

    def convert_ids_to_tokens(self, ids: Sequence[int]) -> list[str]:
        return [self.pieces[number] if 0 <= number < self.size else "" for number in ids]

    def encode(
        self, text: str, add_special_tokens: bool = True, verbose: bool = False
    ) -> list[int]:
        data = text.encode(errors="replace")
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()  # A space may take three byte tokens.
        arguments = data, len(data), ids, len(ids), add_special_tokens, True
        return ids[: self.library.llama_tokenize(self._vocabulary, *arguments)]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = ctypes.create_string_buffer(sum(len(self.pieces[n].encode()) + 1 for n in ids) + 1)
        tokens = (ctypes.c_int32 * len(ids))(*ids)
        arguments = tokens, len(ids), text, len(text), False, not skip_special_tokens
        length = self.library.llama_detokenize(self._vocabulary, *arguments)
        return text.raw[:length].decode(errors="replace")

    def apply_chat_template(self, messages: Any, tokenize: bool = False, **options: Any) -> str:
        first, last = self.convert_ids_to_tokens([self.bos_token_id, self.eos_token_id])
        options.setdefault("chat_template", self.chat_template.get("default"))
        render = optional("transformers.utils.chat_template_utils").render_jinja_template
        return render([messages], bos_token=first, eos_token=last, **options)[0][0]


class Observer:
    """Is asked about each node of llama.cpp's graph, and sees those that it wants once computed."""

    def __init__(self, wants: Callable[[Node], bool], see: Callable[[Node], object]) -> None:
        errors = self._errors = list[BaseException]()

        def call(address: int, is_asked: bool, _: Any) -> bool:
            try:
                if is_asked:
                    return not errors and wants(Node.from_address(address))
                see(Node.from_address(address))
            except BaseException as error:  # ctypes would swallow it, and Ctrl-C too
                errors.append(error)
            return not errors

        self.callback = optional("llama_cpp").ggml_backend_sched_eval_callback(call)

    def raise_error(self) -> None:
        if self._errors:
            raise self._errors.pop()


class LlamaGenerator(Generator):
    def __init__(self, file: Path, threads: int | None, observer: Observer | None = None) -> None:
        self.model, self._capacity, self._length = GgufModel(file, runs=True), 0, 0
        self._observer = observer
        self._threads = threads or psutil.cpu_count(logical=False) or 1
        self._library = self.model.library
        self._batch = self._library.llama_batch_init(_BATCH, 0, 1)
        weakref.finalize(self, _freed, "llama_batch_free", self._batch)

    def start(self, ids: Sequence[int], source: Source, room: int) -> Tensor:
        self._reset(len(ids) + room)
        return self._decode(ids, all_logits=False)[-1]

    def step(self, token: int) -> Tensor:
        return self._decode([token], all_logits=False)[0]

    def rewind(self, length: int) -> None:
        """A recurrent state cannot go back, so it goes on until the context is full."""
        memory = self._library.llama_get_memory(self._context)
        if self._library.llama_memory_seq_rm(memory, 0, length, -1):
            self._length = length
        elif length and self._length >= self._capacity:
            self.rewind(0)

    def logits(self, ids: Sequence[int], source: Source) -> Tensor:
        self._reset(len(ids))
        return self._decode(ids, all_logits=True)

    def sample(self, start: list[int], count: int, length: int) -> list[list[int]]:
        """Write `count` texts side by side, so that each weight is read once for all of them."""
        self._open(count * length, count)
        texts = [start.copy() for _ in range(count)]
        for place in range(length - 1):
            logits = self._run([(x[place], place, n, True) for n, x in enumerate(texts)])
            if place + 1 >= len(start):
                for text, token in zip(texts, logits.softmax(1).multinomial(1), strict=True):
                    text.append(int(token))
        return texts

    def _reset(self, capacity: int) -> None:
        if capacity > self._capacity:
            self._open(max(capacity, _BATCH), 1)
        self.rewind(0)

    def _open(self, capacity: int, sequences: int) -> None:
        with _library() as library:
            options = library.llama_context_default_params()
            options.n_ctx = self._capacity = capacity
            options.n_seq_max = sequences
            options.n_threads = options.n_threads_batch = self._threads
            if self._observer:
                options.cb_eval = self._observer.callback
            self._context = library.llama_init_from_model(self.model.handle, options)
        if not self._context:
            raise SecateursError(f"llama.cpp has no memory for a cache of {capacity:,} tokens.")
        weakref.finalize(self, _freed, "llama_free", self._context, self.model)

    def _decode(self, ids: Sequence[int], all_logits: bool) -> Tensor:
        found = []
        for start in range(0, len(ids), _BATCH):
            part, first = ids[start : start + _BATCH], self._length
            self._length += len(part)
            places = enumerate(part, first)
            found.append(
                self._run([(x, n, 0, all_logits or n + 1 == self._length) for n, x in places])
            )
        return found[0] if len(found) == 1 else torch.cat(found)

    def _run(self, entries: list[tuple[int, int, int, bool]]) -> Tensor:
        """Each entry is a token, its position, its sequence, and whether its logits are wanted."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for n, entry in enumerate(entries):
            batch.token[n], batch.pos[n], batch.seq_id[n][0], batch.logits[n] = entry
            batch.n_seq_id[n] = 1
        status = self._library.llama_decode(self._context, batch)
        if self._observer:
            self._observer.raise_error()
        if status:
            raise SecateursError(f"llama.cpp could not decode the tokens (status {status}).")
        shape = sum(each[3] for each in entries), self.model.size
        logits = np.ctypeslib.as_array(self._library.llama_get_logits(self._context), shape)
        return torch.from_numpy(logits.copy())  # The next call overwrites it.


class Renumbered(Generator):
    """Makes a file with a cut vocabulary take the original's ids, and give logits over those.

    A token that the file lacks is read as the longest one that it starts with.
    """

    def __init__(self, inner: LlamaGenerator, pieces: Sequence[str]) -> None:
        self._inner, self._pieces = inner, pieces
        self._ids = {piece: number for number, piece in enumerate(inner.model.pieces)}
        self._columns = torch.tensor([self._ids.get(each, inner.model.size) for each in pieces])

    def start(self, ids: Sequence[int], source: Source, room: int) -> Tensor:
        return self._spread(self._inner.start([*map(self._own, ids)], source, room))

    def step(self, token: int) -> Tensor:
        return self._spread(self._inner.step(self._own(token)))

    def rewind(self, length: int) -> None:
        self._inner.rewind(length)

    def logits(self, ids: Sequence[int], source: Source) -> Tensor:
        return self._spread(self._inner.logits([*map(self._own, ids)], source))

    def _own(self, token: int) -> int:
        starts = (self._pieces[token][:n] for n in range(len(self._pieces[token]), 0, -1))
        return next((self._ids[each] for each in starts if each in self._ids), 0)

    def _spread(self, logits: Tensor) -> Tensor:
        floor = logits.amin(-1, keepdim=True) - _BELOW_THE_LEAST
        return torch.cat([logits, floor], -1).index_select(-1, self._columns)


def open_gguf(file: Path, threads: int | None, pieces: Sequence[str] = ()) -> Generator:
    """`pieces` is the vocabulary in which the file is to be compared, if that may be larger."""
    generator = LlamaGenerator(file, threads)
    return Renumbered(generator, pieces) if generator.model.size < len(pieces) else generator
