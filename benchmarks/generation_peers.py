"""The runtimes' own quantizers for language models, and timing in genai's own loop."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import onnxruntime_genai as genai
import torch
from huggingface_hub import snapshot_download

from benchmarks.generation_quality import WINDOW
from benchmarks.tasks import shared_folder

GENAI = "onnxruntime-genai"
_PROMPT, _NEW_TOKENS, _ROUNDS = 128, 64, 3
_CHUNKS = 2


def quantize(peer: str, hub: str, original: Path, data: list, tokenizer, folder: Path) -> None:
    """llama.cpp's programs must be on the PATH. They get the same calibration text."""
    folder.mkdir()
    if peer == "llm-compressor":
        (ids := folder / "ids.json").write_text(json.dumps(data))
        script = Path(__file__).with_name("llm_compressor.py")
        _run(os.environ["SECATEURS_LLMCOMPRESSOR_PYTHON"], "-P", script, hub, ids, folder)
        return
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


def perplexities(file: Path, generator, tokenizer) -> dict[str, float]:
    """Score one file with the stock `llama-perplexity`, and with our own tokens and logits.

    That program scores the second half of each window.
    """
    text = shared_folder() / "data/wikitext2-test.txt"
    command = "llama-perplexity", "-m", file, "-f", text, "-c", WINDOW, "--chunks", _CHUNKS
    log = subprocess.check_output([*map(str, command)], stderr=subprocess.STDOUT, text=True)
    ids, losses = torch.tensor(tokenizer.encode(text.read_text(), verbose=False)), []
    for window in ids.split(WINDOW)[:_CHUNKS]:
        logits = generator.logits(window.tolist(), {})[WINDOW // 2 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, window[WINDOW // 2 + 1 :]))
    stock = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
    return {"stock": stock, "ours": torch.stack(losses).mean().exp().item()}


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
