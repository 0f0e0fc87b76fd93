"""vLLM as a runtime. It does not run here, so transformers judges its files, untimed."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from secateurs._data.decoders import cache_argument
from secateurs._data.devices import has_room
from secateurs._data.isolation import silenced
from secateurs._errors import SecateursError, summarise
from secateurs._extras import optional
from secateurs._runtimes.generation import (
    CHAT,
    Generator,
    GeneratorFile,
    GeneratorRuntime,
    Source,
    TokenSettings,
    Writer,
    example_prompts,
)
from secateurs._runtimes.protocol import Artifact
from secateurs._runtimes.saving import Usage, copy_files
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import SHORT, Timing, TimingPair
from secateurs._runtimes.tokenization import chat_templates
from secateurs._runtimes.vllm.checkpoint import (
    CONFIG,
    INDEX,
    SHARD,
    CheckpointWriter,
    update_config,
)
from secateurs._runtimes.vllm.types import FLOAT, TYPES

_SERVE = "Serve this folder with `vllm serve .`, or with SGLang. "
_RUN = """from transformers import pipeline

generate = pipeline("text-generation", folder)
outputs = generate({prompt}, max_new_tokens={most}, return_full_text=False)
answer = outputs[0]["generated_text"]"""
_README_TOKENS = 64
_HALVES = torch.float16, torch.bfloat16


class VllmRuntime(GeneratorRuntime):
    file_names, float_type, types = (INDEX, SHARD), FLOAT, TYPES
    is_timed, is_checkpoint = False, True

    def __init__(self, target: Target) -> None:
        optional("compressed_tensors")
        super().__init__(target)

    @classmethod
    def claims(cls, file: Path) -> bool:
        return file.name == INDEX

    def time(self, original: Artifact, candidate: Artifact, instances: int = SHORT) -> TimingPair:
        """For the search alone, a smaller file counts as a faster one."""
        gain = original.size / candidate.size
        return TimingPair(Timing(1, 1, 1, (1, 1)), Timing(1 / gain, 1 / gain, gain, (gain, gain)))

    def writer(self, model: Any, tokenizer: Any, source: Source) -> Writer:
        return CheckpointWriter(model)

    def generator(self, file: Path, tokens: TokenSettings | None) -> Generator:
        return _InTransformers(_loaded(file.parent), self.work_device)

    def require_runnable(self, file: Path) -> None:
        if not (self.claims(file) and file.is_file()):
            raise SecateursError(f"'{file}' is not the {INDEX} of a checkpoint.")

    def open(self, file: Path, tokens: TokenSettings | None = None) -> GeneratorFile:
        files = file, file.with_name(CONFIG), *file.parent.glob("*.safetensors")
        size = sum(each.stat().st_size for each in files)
        return GeneratorFile(partial(self.generator, file, tokens), size)

    def vocabulary(self, file: Path) -> TokenSettings:
        tokenizer = None
        if file.with_name("tokenizer_config.json").is_file():
            load = optional("transformers").AutoTokenizer.from_pretrained
            tokenizer = load(file.parent, trust_remote_code=False)
        return self.vocabulary_of(_loaded(file.parent), tokenizer)

    def install(self, written: Path, folder: Path) -> None:
        """The folder has the source's own settings, to which only the schemes are added."""
        copy_files((written / name for name in self.file_names), folder)
        config = json.loads((written / CONFIG).read_bytes())
        update_config(
            folder, {k: config[k] for k in ("dtype", "quantization_config") if k in config}
        )

    def usage(self, model: Any, tokens: TokenSettings, folder: Path) -> Usage:
        if tokens.tokenizer is None:
            return Usage(f"{_SERVE}Add the model's tokenizer to it first.")
        words, prompt = "To continue the text `prompt` in transformers:", "prompt"
        if "default" in chat_templates(tokens.tokenizer):
            words, prompt = "To answer the text `prompt` in transformers:", CHAT
        context = tokens.context_length or 4 * _README_TOKENS
        code = _RUN.format(prompt=prompt, most=min(_README_TOKENS, context // 4))
        packages = "transformers", "compressed-tensors"
        return Usage(_SERVE + words, code, packages, example_prompts(context)[:1])


def _loaded(folder: Path) -> Any:
    load = optional("transformers").AutoModelForCausalLM.from_pretrained
    try:
        with silenced():
            return load(folder, dtype=torch.float32, trust_remote_code=False)
    except (KeyError, OSError, RuntimeError, ValueError) as error:
        raise SecateursError(
            f"transformers cannot open the model as a checkpoint ({summarise(error)}). Its config "
            "must describe it, so start from the uncut model or one cut with uniform=True."
        ) from error


class _InTransformers(Generator):
    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._cache = model, None
        for weight in model.parameters():  # Some versions of transformers leave routers in 16 bits.
            weight.data = weight.data.float() if weight.dtype in _HALVES else weight.data
        with silenced():  # The first call unpacks the weights, with a progress bar.
            self.logits([0], {})
        if has_room(device, sum(each.nbytes for each in model.parameters())):
            model.to(device)

    def start(self, ids: Sequence[int], source: Source, room: int) -> Tensor:
        return self.logits(ids, source)[-1]

    def step(self, token: int) -> Tensor:
        return self._continued([token])[0]

    def rewind(self, length: int) -> None:
        raise NotImplementedError("Only a timing goes back.")

    def logits(self, ids: Sequence[int], source: Source) -> Tensor:
        self._cache = None
        return self._continued(ids)

    @torch.no_grad()
    def _continued(self, ids: Sequence[int]) -> Tensor:
        cache = {cache_argument(self._model): self._cache}
        outputs = self._model(torch.tensor([ids]).to(self._model.device), use_cache=True, **cache)
        self._cache = outputs[1]
        return outputs.logits[0].float().cpu()
