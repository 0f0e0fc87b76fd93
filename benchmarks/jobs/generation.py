"""GPT-2 on WikiText-2, and Whisper on LibriSpeech."""

import json
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import transformers

from benchmarks.jobs.manual import COUNTED, costs, run_section

_CLIPS, _WINDOWS, _TESTED = 40, 96, 16
_TOKENS = {"openai/whisper-tiny": 32, "openai-community/gpt2": 12}
_TINY = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def _tiny_gpt2() -> tuple:
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=64, **_TINY)
    batches = [{"input_ids": torch.randint(3, 64, (8, 16))} for _ in range(5)]
    prompt = {"input_ids": batches[0]["input_ids"][:1, :4]}
    return transformers.GPT2LMHeadModel(config), batches[1:], batches[:1], prompt


def _tiny_whisper() -> tuple:
    each = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}
    sizes = {f"{side}_{key}": each[key] for side in ("encoder", "decoder") for key in each}
    sizes |= {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 16}
    config = transformers.WhisperConfig(
        decoder_start_token_id=1, begin_suppress_tokens=None, **sizes, **_TINY
    )
    batches = [
        {"input_features": torch.randn(8, 8, 32), "decoder_input_ids": torch.randint(64, (8, 12))}
        for _ in range(5)
    ]
    prompt = {"input_features": batches[0]["input_features"][:1]}
    return transformers.WhisperForConditionalGeneration(config), batches[1:], batches[:1], prompt


def _text(split: str) -> str:
    folder = import_module("benchmarks.tasks").shared_folder()
    return (folder / f"data/wikitext2-{split}.txt").read_text()


def _gpt2(name: str) -> tuple:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batches(split: str, count: int) -> list[dict]:
        windows = tokenizer(_text(split), return_tensors="pt", verbose=False).input_ids.split(
            128, 1
        )
        return [{"input_ids": each} for each in windows[:: len(windows) // count][:count]]

    tested = batches("test", 2 * _TESTED)
    prompt = {"input_ids": tested[0]["input_ids"][:, :16]}
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, batches("valid", _WINDOWS), tested, prompt


def _whisper(name: str) -> tuple:
    processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")
    recordings = import_module("benchmarks.generation_quality").recordings

    def clips(split: str, count: int) -> list[dict]:
        # The transcripts are in capitals, which Whisper does not write.
        encode = partial(processor.tokenizer, return_tensors="pt")
        return [
            source | {"decoder_input_ids": encode(f" {text.capitalize()}.").input_ids}
            for source, text in recordings(split, processor)[:count]
        ]

    tested = clips("test", _TESTED)
    prompt = {"input_features": tested[0]["input_features"], "language": "en"}
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    return model, clips("calibration", _CLIPS), tested, prompt


@torch.no_grad()
def _perplexity(model: torch.nn.Module, batches: list[dict]) -> float:
    def loss(batch: dict) -> torch.Tensor:
        ids = batch.get("decoder_input_ids", batch.get("input_ids"))
        return torch.nn.functional.cross_entropy(model(**batch).logits[:, :-1].mT, ids[:, 1:])

    return torch.stack([*map(loss, batches)]).mean().exp().item()


def run(name: str, quick: bool) -> dict:
    tiny, full = (_tiny_whisper, _whisper) if "whisper" in name else (_tiny_gpt2, _gpt2)
    model, batches, tested, prompt = tiny() if quick else full(name)
    given = {"model": model.eval(), "batches": batches, "prompt": prompt}
    replacements = COUNTED | {"=32": "=6"} if quick else {"=32": f"={_TOKENS[name]}"}
    variables = run_section("Generation with a cache", replacements, **given)
    result = variables["result"]
    before, after = (_perplexity(each, tested) for each in (model, result.model))
    figures = costs(result.report.to_dict()) | {
        "quality": f"Perplexity {before:.2f} to {after:.2f}",
        "cached": variables["tokens"].tolist(),
        "uncached": variables["generate"](result.model, use_cache=False).tolist(),
    }
    if quick:
        result.save("small", opset=20)
        figures["report"] = json.loads(Path("small/report.json").read_text())
    return figures
