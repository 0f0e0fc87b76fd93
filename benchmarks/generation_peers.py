"""llama.cpp's and onnxruntime-genai's own quantizers, and timing in genai's own loop."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import onnxruntime_genai as genai
from huggingface_hub import snapshot_download

from benchmarks.generation_quality import WINDOW

GENAI = "onnxruntime-genai"
_PROMPT, _NEW_TOKENS, _ROUNDS = 128, 64, 3


def quantize(peer: str, hub: str, original: Path, data: list, tokenizer, folder: Path) -> None:
    """llama.cpp's programs must be on the PATH. They get the same calibration text."""
    folder.mkdir()
    if peer == GENAI:
        builder = [
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "-p",
            "int4",
            "-e",
            "cpu",
        ]
        source = snapshot_download(hub, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        _run(
            *builder,
            "-i",
            source,
            "-o",
            folder,
            "-c",
            folder / "cache",
            "--extra_options",
            "hf_token=false",
        )
        return
    if not (matrix := original / "imatrix.gguf").exists():
        (text := original / "calibration.txt").write_text("".join(map(tokenizer.decode, data)))
        options = "-c", WINDOW, "--parse-special", "--no-ppl"
        _run("llama-imatrix", "-m", original / "model.gguf", "-f", text, "-o", matrix, *options)
    _run(
        "llama-quantize", "--imatrix", matrix, original / "model.gguf", folder / "model.gguf", peer
    )


def _run(*command) -> None:
    subprocess.run([*map(str, command)], check=True)


def genai_speeds(original: Path, folder: Path) -> dict:
    models = [genai.Model(str(each)) for each in (original, folder)]
    rounds = [[*map(_seconds_each_token, models)] for _ in range(_ROUNDS)]
    speedup = median(before / after for before, after in rounds)
    return {"speedup": speedup, "tokens_per_second": 1 / median(after for _, after in rounds)}


def _seconds_each_token(model) -> float:
    options = genai.GeneratorParams(model)
    length = _PROMPT + _NEW_TOKENS + 2
    options.set_search_options(min_length=length, max_length=length, do_sample=False)
    generator = genai.Generator(model, options)
    generator.append_tokens([*range(100, 100 + _PROMPT)])
    generator.generate_next_token()
    start = time.perf_counter()
    for _ in range(_NEW_TOKENS):
        generator.generate_next_token()
    return (time.perf_counter() - start) / _NEW_TOKENS
