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


def require_runnable(file: Path) -> None:
    if not file.is_file():
        raise SecateursError(f"There is no GGUF file '{file}'.")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    environment |= {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", __name__, str(file)]
    seconds, cause = _SECONDS + file.stat().st_size / _BYTES_EACH_SECOND, "it does not finish"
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

        resource.setrlimit(resource.RLIMIT_DATA, (_SPARE_BYTES + file.stat().st_size,) * 2)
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
