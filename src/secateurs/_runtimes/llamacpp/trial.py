"""Trying a GGUF file in another process, since llama.cpp aborts on many damaged ones."""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from secateurs._errors import SecateursError
from secateurs._extras import optional

_SPARE_BYTES = 2 * 10**9  # that the process may allocate, beyond the size of the file
_SECONDS, _BYTES_EACH_SECOND = 60, 1e7
_CAUSE = re.compile(r"GGML_ASSERT.*|error loading.*|gguf_\w+: .*")


def parts_of(file: Path) -> list[Path]:
    """Return all the files of a model that is split, which llama.cpp finds by their names."""
    if not file.is_file():
        raise SecateursError(f"There is no GGUF file '{file}'.")
    if not (split := re.fullmatch(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", file.name)):
        return [file]
    parts = [file.with_name(f"{split[1]}-{n + 1:05}{split[2]}") for n in range(int(split[3]))]
    if missing := next((each for each in parts if not each.is_file()), None):
        raise SecateursError(
            f"'{file}' is one of {len(parts)} parts, but '{missing.name}' is missing. Put all of "
            "them in one folder."
        )
    if parts and parts[0] != file:
        raise SecateursError(f"'{file}' is a later part of a model. Name the first: '{parts[0]}'.")
    return parts or [file]


def _size_of(file: Path) -> int:
    return sum(each.stat().st_size for each in parts_of(file))


def require_runnable(file: Path) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    environment |= {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", __name__, str(file)]
    seconds, cause = _SECONDS + _size_of(file) / _BYTES_EACH_SECOND, "it does not finish"
    with suppress(subprocess.TimeoutExpired):
        ended = subprocess.run(command, capture_output=True, env=environment, timeout=seconds)
        if not ended.returncode:
            return
        found = _CAUSE.search(ended.stderr.decode(errors="replace"))
        cause = repr(found[0][:200]) if found else "it fails on its first token"
    raise SecateursError(
        f"llama.cpp cannot run '{file}' ({cause}). It is damaged, or holds an architecture that "
        f"llama-cpp-python {optional('llama_cpp').__version__} does not know."
    )


def _runs(file: Path) -> bool:
    """Load the file, decode one token, and tokenize characters that hold every byte."""
    with suppress(ImportError, OSError, ValueError):  # Not every system has this limit.
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_SPARE_BYTES + _size_of(file),) * 2)
    library = optional("llama_cpp")
    library.llama_backend_init()
    options, settings = library.llama_model_default_params(), library.llama_context_default_params()
    options.n_gpu_layers, options.use_extra_bufts = 0, False
    settings.n_ctx, settings.n_ubatch, settings.n_threads = 256, 8, 1
    model = library.llama_model_load_from_file(os.fsencode(file), options)
    if not (context := model and library.llama_init_from_model(model, settings)):
        return False
    characters = map(chr, [*range(256), *range(256, sys.maxunicode, 2003), *range(256, 2048, 64)])
    text = " ".join(characters).encode(errors="ignore")
    ids, vocabulary = (ctypes.c_int32 * (3 * len(text)))(), library.llama_model_get_vocab(model)
    failed = library.llama_decode(context, library.llama_batch_get_one(ids, 1))
    if library.llama_vocab_type(vocabulary):
        library.llama_tokenize(vocabulary, text, len(text), ids, len(ids), True, True)
    has_context = library.llama_model_n_ctx_train(model) > 0
    return has_context and not failed and bool(library.llama_get_logits(context))


if __name__ == "__main__":
    sys.exit(not _runs(Path(sys.argv[1])))
