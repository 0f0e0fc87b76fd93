"""Importing the optional libraries that only some models and files need."""

from importlib import import_module
from typing import Any

from secateurs._errors import SecateursError, summarise

_EXTRAS = {
    "ai_edge_litert": "litert",
    "ai_edge_quantizer": "litert",
    "compressed_tensors": "vllm",
    "gguf": "llamacpp",
    "huggingface_hub": "hf",
    "jiwer": "metrics",
    "litert_torch": "litert",
    "llama_cpp": "llamacpp",
    "openvino": "openvino",
    "sentence_transformers": "hf",
    "soundfile": "audio",
    "timm": "timm",
    "torchao": "float8",
    "transformers": "hf",
}


def optional(module: str) -> Any:
    """Import a module, or say which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise SecateursError(
            f"This needs {package}, which could not be imported ({summarise(error)}). "
            + how_to_install(_EXTRAS.get(package, "files"))
        ) from error


def how_to_install(extra: str) -> str:
    return f"To install secateurs[{extra}], run `pip install '.[{extra}]'` in its source folder."
