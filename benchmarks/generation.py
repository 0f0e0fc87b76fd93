"""Language models in llama.cpp and onnxruntime-genai beside their peers, and cached Whisper."""

import shutil
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import transformers

import secateurs as sec
from benchmarks import generation_peers as peers
from benchmarks import generation_quality as quality
from benchmarks.budgets import closest
from benchmarks.machine import peak_gb, watching_memory
from benchmarks.rows import GENERATION
from benchmarks.store import cache_file, load_rows
from benchmarks.tasks import has_data
from secateurs._data.calls import Call
from secateurs._runtimes.llamacpp.session import open_gguf
from secateurs._runtimes.onnxruntime.cached.session import open_decoder
from secateurs._runtimes.registry import open_generating_runtime
from secateurs._runtimes.workload import Workload

TARGETS = {x: sec.Target(runtime=x, new_tokens=64) for x in ("llama.cpp", "onnxruntime", "vllm")}


def names() -> list[str]:
    return list(GENERATION) if has_data("generation") else []


def run(name: str) -> dict:
    model_name, runtime, tool = GENERATION[name]
    shutil.rmtree(folder := cache_file("generation", name), ignore_errors=True)
    with warnings.catch_warnings(action="ignore"):
        if model_name == "Whisper":
            return _whisper(tool, folder)
        return _language_model(model_name, runtime, tool, folder)


def _language_model(model_name: str, runtime: str, tool: dict | str, folder: Path) -> dict:
    hub = f"HuggingFaceTB/{model_name}-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(hub, dtype="auto")
    tokenizer, target = transformers.AutoTokenizer.from_pretrained(hub), TARGETS[runtime]
    data, original = (
        quality.calibration(tokenizer),
        cache_file("generation", f"{model_name} {runtime}"),
    )
    if not original.exists() and runtime != "vllm":
        files = _in_float(model, tokenizer, {}, target)
        shutil.copytree(files.folder.path, original)
    start = time.perf_counter()
    if isinstance(tool, dict):
        held_out = {"eval_data": data[:1], "tokenizer": tokenizer, "target": target}
        budget, given, route = _budget(tool), model, ""
        if budget.pop("from_file", False):
            given, held_out["tokenizer"], route = original / "model.gguf", None, "From GGUF: "
        with watching_memory() as figures:
            result = closest(partial(sec.shrink, given, data, **budget, **held_out))
        figures["chose"] = route + _chosen(result.report.to_dict())
        result.save(folder)
    else:
        figures = {}
        peers.quantize(tool, hub, original, data, tokenizer, folder)
    figures["seconds"] = time.perf_counter() - start
    with torch.no_grad():
        if runtime == "llama.cpp":
            file, size = folder / "model.gguf", (folder / "model.gguf").stat().st_size
            _, after = sec.measure([original / "model.gguf", file], None)
            speeds = {"speedup": after.speedup, "tokens_per_second": 1e3 / after.latency_ms}
            generator = open_gguf(file, None)
            if isinstance(tool, dict):
                figures["perplexity"] = peers.perplexities(file, generator, tokenizer)
        elif runtime == "vllm":
            size = sum(x.stat().st_size for x in folder.glob("*.safetensors"))
            opened = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            speeds, generator = {}, quality.InTorch(opened)
        else:
            size = sum(each.stat().st_size for each in folder.glob("model.onnx*"))
            speeds, generator = (
                peers.genai_speeds(original, folder),
                open_decoder(folder / "model.onnx", None),
            )
        figures |= speeds | quality.of_generator(model_name, model, tokenizer, generator)
    return figures | {"size_mb": size / 1e6}


def _in_float(model, tokenizer, source: dict, target: sec.Target):
    return open_generating_runtime(target).build(model, Workload([Call((), source)]), tokenizer)


def _budget(options: dict) -> dict:
    """A budget may be a multiple of a peer's figure, which must then be measured first."""
    rows = load_rows("generation")
    return {k: x[0] * rows[x[1]][k] if isinstance(x, tuple) else x for k, x in options.items()}


def _chosen(report: dict) -> str:
    types = Counter(report["compression"].get("weight_types", {}).values()).most_common()
    changes = [each.rstrip(".") for each in report["compression"].get("changes", ())]
    missed = ["budget missed"] * (not report["budget_met"])
    return ", ".join([*(f"{count} {name}" for name, count in types), *changes, *missed])


def _whisper(options: dict, folder: Path) -> dict:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    processor, target = (
        transformers.AutoProcessor.from_pretrained("openai/whisper-tiny"),
        sec.Target(new_tokens=32, prompt_tokens=4),
    )
    model.generation_config.language = "en"
    data = [source for source, _ in quality.recordings("calibration", processor)]
    start = time.perf_counter()
    result = sec.shrink(model, data, methods="auto", tokenizer=processor, target=target, **options)
    figures = {"seconds": time.perf_counter() - start, "peak_gb": peak_gb()}
    result.save(folder)
    with torch.no_grad():
        original = _in_float(model, None, data[0], target)
    files = original.folder.path / "model.onnx", folder / "model.onnx"
    _, after = sec.measure(files, data[0], target=target)
    errors = [quality.word_errors(open_decoder(each, None), processor) for each in files]
    report = result.report.to_dict()
    return figures | {
        "chose": _chosen(report),
        "speedup": after.speedup,
        "tokens_per_second": 1e3 / after.latency_ms,
        "size_mb": report["candidate"]["size_mb"],
        "word_errors": errors,
    }
