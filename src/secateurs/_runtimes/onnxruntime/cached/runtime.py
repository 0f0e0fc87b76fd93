"""ONNX Runtime with a KV cache: a decoder's files, and the settings for onnxruntime-genai."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from secateurs._data.decoders import (
    context_length,
    end_tokens,
    first_token,
    sampling_settings,
    token_table,
    weight_keys,
)
from secateurs._data.fingerprint import fingerprint
from secateurs._data.isolation import silenced
from secateurs._data.models import named_tensors
from secateurs._errors import SecateursError, summarise
from secateurs._extras import optional
from secateurs._runtimes.generation import (
    Generator,
    GeneratorFile,
    GeneratorRuntime,
    Source,
    TokenSettings,
    Weights,
    Writer,
)
from secateurs._runtimes.onnxruntime.cached.graphs import (
    DECODER,
    ENCODER,
    PAST,
    PRESENT,
    Graphs,
    traced,
)
from secateurs._runtimes.onnxruntime.cached.operators import LOOKUP
from secateurs._runtimes.onnxruntime.cached.session import (
    GENAI_CONFIG,
    is_cached_decoder,
    open_decoder,
)
from secateurs._runtimes.onnxruntime.cached.usage import usage_of
from secateurs._runtimes.onnxruntime.cached.weights import (
    DATA_FILE,
    FLOAT,
    TYPES,
    DataFile,
    weight_of,
)
from secateurs._runtimes.saving import Usage
from secateurs._runtimes.target import Target
from secateurs._runtimes.tokenization import as_trained

_LONGEST_CONTEXT = 8192  # unless the target's is longer. The rotary tables grow with it.
# The generation settings that onnxruntime-genai has too, and that need no batch.
_SEARCH = "do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "min_length"


class CachedOnnxRuntime(GeneratorRuntime):
    file_names, float_type, types = (DECODER, DATA_FILE, ENCODER, GENAI_CONFIG), FLOAT, TYPES

    @classmethod
    def claims(cls, file: Path) -> bool:
        return is_cached_decoder(file)

    def writer(self, model: Any, tokenizer: Any, source: Source) -> Writer:
        return _DecoderWriter(model, source, self.target)

    def generator(self, file: Path, tokens: TokenSettings | None) -> Generator:
        return open_decoder(file, self.target.threads)

    def require_runnable(self, file: Path) -> None:
        if not self.claims(file):
            raise SecateursError(
                f"'{file}' is neither a .gguf file, nor a cached decoder with {GENAI_CONFIG} or "
                f"{ENCODER} beside it."
            )

    def open(self, file: Path, tokens: TokenSettings | None = None) -> GeneratorFile:
        names = file.name, f"{file.name}[._]data", ENCODER, GENAI_CONFIG
        size = sum(each.stat().st_size for name in names for each in file.parent.glob(name))
        return GeneratorFile(partial(self.generator, file, tokens), size)

    def vocabulary(self, file: Path) -> TokenSettings:
        if not (settings := file.with_name(GENAI_CONFIG)).is_file():
            raise SecateursError(
                f"The original must be a module, a .gguf file, or a decoder with {GENAI_CONFIG} "
                "beside it."
            )
        try:
            tokenizer, config = None, json.loads(settings.read_bytes())["model"]
            if file.with_name("tokenizer.json").is_file():
                load = optional("transformers").AutoTokenizer.from_pretrained
                tokenizer = as_trained(load(file.parent, trust_remote_code=False))
            ends = np.atleast_1d(config["eos_token_id"]).tolist()
            return TokenSettings(tokenizer, config["vocab_size"], config["context_length"], ends)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise SecateursError(
                f"'{settings}' or the tokenizer beside it is damaged ({summarise(error)})."
            ) from error

    def has_encoder(self, file: Path) -> bool:
        return file.with_name(ENCODER).is_file()

    def usage(self, model: Any, tokens: TokenSettings, folder: Path) -> Usage:
        context = tokens.context_length
        if (settings := folder / GENAI_CONFIG).is_file():
            context = json.loads(settings.read_bytes())["model"]["context_length"]
        return usage_of(model, tokens, folder, context)


class _DecoderWriter:
    holds_uneven_widths = True

    def __init__(self, model: Any, source: Source, target: Target) -> None:
        """`source` is an example of the encoder's inputs, if the model has an encoder."""
        longest = max(_LONGEST_CONTEXT, target.prompt_tokens + (target.new_tokens or 0))
        self._context = min(context_length(model) or longest, longest)
        self._source = source
        self._graphs: dict[str, Graphs] = {}
        self._traced(model)

    def write(self, model: Any, tokenizer: Any, weights: Weights, folder: Path) -> None:
        graphs, layers = self._traced(model), {key: x for x, key in weight_keys(model).items()}
        nodes = (node for each in graphs.files.values() for node in each.graph)
        tables = {weight_of(node) for node in nodes if node.op_type == LOOKUP}
        with (folder / DATA_FILE).open("wb") as stream:
            data = DataFile(stream, layers, weights)
            for name, graph in graphs.files.items():
                ir.save(data.filled(graph, tables), folder / name)
        if graphs.attentions:
            text = json.dumps(self._genai_config(model, tokenizer, graphs), indent=2)
            (folder / GENAI_CONFIG).write_text(text + "\n", encoding="utf-8")

    def _traced(self, model: Any) -> Graphs:
        """A graph holds the modules and all their tensors, but no matrix or its width."""
        modules = [(name, type(each)) for name, each in model.named_modules()]
        matrices = {*weight_keys(model).values()}
        held = {key: x for key, x in named_tensors(model).items() if key not in matrices}
        if (key := fingerprint([modules, held])) not in self._graphs:
            try:
                with silenced():
                    self._graphs = {key: traced(model, self._source, self._context)}
            except Exception as error:
                raise SecateursError(
                    f"{type(model).__name__} does not export with a KV cache ({summarise(error)}). "
                    "Leave out new_tokens to get one forward pass."
                ) from error
        return self._graphs[key]

    def _genai_config(self, model: Any, tokenizer: Any, graphs: Graphs) -> dict[str, Any]:
        (heads, key_heads, size), ends = graphs.attentions[0], end_tokens(model, tokenizer) or [0]
        width = graphs.files[DECODER].graph.outputs[0].shape[2]
        decoder = {
            "filename": DECODER,
            "session_options": {"provider_options": []},
            "hidden_size": token_table(model).weight.shape[1],
            "head_size": size,
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads,
            "num_hidden_layers": len(graphs.attentions),
            "inputs": {"input_ids": "input_ids", "attention_mask": "attention_mask"}
            | {f"past_{each}_names": f"{PAST}.%d.{each}" for each in ("key", "value")},
            "outputs": {"logits": "logits"}
            | {f"present_{each}_names": f"{PRESENT}.%d.{each}" for each in ("key", "value")},
        }
        tokens = {"bos_token_id": first_token(model, tokenizer) or 0, "eos_token_id": ends}
        given, context = sampling_settings(model), graphs.context
        search = {name: given[name] for name in _SEARCH if name in given}
        # genai masks the padding in a prompt, so no token that a chat holds may stand for it.
        tokens["pad_token_id"] = width
        return {
            "model": {"type": "decoder", "context_length": context, "decoder": decoder}
            | {"vocab_size": width, **tokens},
            "search": {"max_length": context, "past_present_share_buffer": True, **search},
        }
