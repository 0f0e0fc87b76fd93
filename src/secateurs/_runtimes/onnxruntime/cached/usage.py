"""The README's lines for a cached decoder, and for an encoder-decoder."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import wavfile

from secateurs._data.decoders import has_encoder
from secateurs._extras import optional
from secateurs._runtimes.generation import CHAT, TokenSettings, example_prompts
from secateurs._runtimes.saving import Usage
from secateurs._runtimes.tokenization import chat_templates

_TOKENIZER = """from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)"""
_GENAI = """model = genai.Model(folder)
options = genai.GeneratorParams(model)
options.set_search_options(max_length=min(len(prompt_ids) + 128, {context}))
generator = genai.Generator(model, options)
generator.append_tokens(prompt_ids)
while not generator.is_done():
    generator.generate_next_token()
outputs = generator.get_sequence(0)"""
_GREEDY = """import json
from pathlib import Path

import numpy as np
import onnxruntime
{imports}
settings = json.loads(Path(folder, "generation_config.json").read_text())
encoder = onnxruntime.InferenceSession(f"{{folder}}/encoder.onnx")
decoder = onnxruntime.InferenceSession(f"{{folder}}/model.onnx")
caches = [x for x in decoder.get_inputs() if x.name.startswith("past")]
# The tokens that may follow the first. Where there are several, the model chooses.
forced = [{forced}]


def generate(source, forced=forced, times=None):
    cross = dict(zip([x.name for x in encoder.get_outputs()], encoder.run(None, source)))
    past = {{x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in caches}}
    token, tokens = {first}, []
    for step in range({most}):
        inputs = {{"input_ids": np.array([[token]], np.int64), **past, **cross}}
        logits, *present = decoder.run(None, inputs)
        scores, past = logits[0, -1], dict(zip(past, present))
        if step < len(forced):
            token = max(forced[step], key=lambda each: scores[each])
            continue
        for name in ["suppress_tokens"] + ["begin_suppress_tokens"] * (not tokens):
            scores[np.isin(np.arange(len(scores)), settings.get(name) or [])] = -np.inf
        if times and np.logaddexp.reduce(scores[times:]) > scores[:times].max():
            scores[:times] = -np.inf  # The timestamps together are likelier than any word.
        if (token := int(scores.argmax())) in {ends}:
            break
        tokens.append(token)
    return tokens


"""
_TEXT_TO_TEXT = """tokenizer = AutoTokenizer.from_pretrained(folder)
outputs = generate({"input_ids": np.array([tokenizer.encode(prompt)], np.int64)})
answer = tokenizer.decode(outputs, skip_special_tokens=True)"""
_AUDIO_IMPORTS = """import soundfile
from scipy.signal import resample_poly
from transformers import AutoProcessor
"""
_TRANSCRIBE = """processor = AutoProcessor.from_pretrained(folder)
rate, window = processor.feature_extractor.sampling_rate, processor.feature_extractor.n_samples
channels, own_rate = soundfile.read(recording, dtype="float32", always_2d=True)
samples, texts = resample_poly(channels.mean(1), rate, own_rate), []
times = (settings.get("no_timestamps_token_id") or np.inf) + 1  # Later tokens each count 20 ms.
while len(samples):
    heard = processor.feature_extractor(samples[:window], sampling_rate=rate, return_tensors="np")
    source, end = {"input_features": heard["input_features"]}, window
    if len(samples) <= window or times == np.inf:
        tokens = generate(source)
    else:  # The model may stop early, so the next window starts where its last sentence ended.
        tokens = generate(source, [*forced[:-1], [times]], times)
        ends = [n for n in range(1, len(tokens)) if tokens[n - 1] < times < tokens[n] - 50]
        if ends:
            tokens, end = tokens[: ends[-1]], (tokens[ends[-1]] - times) * rate // 50
    words = [each for each in tokens if each < times]
    texts.append(processor.tokenizer.decode(words, skip_special_tokens=True).strip())
    samples = samples[end:]
transcript = " ".join(texts)"""
_ANY_LANGUAGE = '*settings["lang_to_id"].values()'
_MOST_TOKENS = 512  # for an encoder-decoder whose positions have no limit


def usage_of(model: Any, tokens: TokenSettings, folder: Path, context: int | None) -> Usage:
    # This code is run, so the settings that it takes from a model's files must be numbers.
    context = int(context or _MOST_TOKENS)
    if has_encoder(model):
        return _with_encoder(model, tokens, folder, context)
    start, generate = "import onnxruntime_genai as genai\n", _GENAI.format(context=context)
    if tokens.tokenizer is None:
        examples = [{"prompt_ids": [1] * count} for count in (1, min(context // 2, 64))]
        words = "With a list of token ids as `prompt_ids`:"
        return Usage(words, f"{start}\n{generate}", ("onnxruntime-genai",), examples)
    words, encode = "To continue the text `prompt`:", "prompt_ids = tokenizer.encode(prompt)"
    if "default" in chat_templates(tokens.tokenizer):
        words = "To answer the text `prompt`, through the model's chat template:"
        encode = f"messages = {CHAT}\nprompt_ids = tokenizer.apply_chat_template("
        encode += "messages, add_generation_prompt=True, return_dict=False)"
    decode = "answer = tokenizer.decode(outputs[len(prompt_ids) :], skip_special_tokens=True)"
    code = "\n".join([start + _TOKENIZER, encode, generate, decode])
    packages = "onnxruntime-genai", "transformers", "jinja2"
    return Usage(words, code, packages, example_prompts(context))


def _with_encoder(model: Any, tokens: TokenSettings, folder: Path, context: int) -> Usage:
    config = model.generation_config
    first = config.decoder_start_token_id
    first = int(config.bos_token_id if first is None else first)
    ends = [*map(int, tokens.end_tokens)]
    settings = {"first": first, "most": context - 1, "forced": _forced(config), "ends": ends}
    if model.main_input_name == "input_ids" and tokens.tokenizer:
        start = _GREEDY.format(imports="from transformers import AutoTokenizer\n", **settings)
        words, packages = "To answer the text `prompt`, greedily:", ("onnxruntime", "transformers")
        return Usage(words, start + _TEXT_TO_TEXT, packages, example_prompts(context))
    has_processor = tokens.tokenizer and any(folder.glob("*processor_config.json"))
    if model.main_input_name == "input_features" and has_processor:
        return Usage(
            "To transcribe the audio file `recording`, of any length:",
            _GREEDY.format(imports=_AUDIO_IMPORTS, **settings) + _TRANSCRIBE,
            ("onnxruntime", "transformers", "scipy", "soundfile"),
            [{"recording": _silence(seconds)} for seconds in (1, 31)],
        )
    words = f"With the encoder's `{model.main_input_name}` for one example, as the array `inputs`:"
    call = f'outputs = generate({{"{model.main_input_name}": inputs}})'
    return Usage(words, _GREEDY.format(imports="", **settings) + call, ("onnxruntime",))


def _forced(config: Any) -> str:
    """Return the code that lists the choices at each place of the decoder's prompt."""
    settings = config.to_dict()
    forced: list[Any] = [settings.get("forced_bos_token_id")]
    if languages := settings.get("lang_to_id"):
        codes = optional("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE
        language, task = str(settings.get("language")).lower().strip("<|>"), settings.get("task")
        is_set = settings.get("language") or task
        older = {} if is_set else dict(settings.get("forced_decoder_ids") or ())
        chosen = languages.get(f"<|{codes.get(language, language)}|>", older.get(1))
        forced = [chosen or _ANY_LANGUAGE]
        forced.append(older.get(2) or settings["task_to_id"][task or "transcribe"])
    forced.append(settings.get("no_timestamps_token_id"))
    choices = (each if each is _ANY_LANGUAGE else int(each) for each in forced if each is not None)
    return ", ".join(f"[{each}]" for each in choices)


def _silence(seconds: int) -> io.BytesIO:
    wavfile.write(file := io.BytesIO(), 8000, np.zeros(8000 * seconds, np.int16))
    return file
