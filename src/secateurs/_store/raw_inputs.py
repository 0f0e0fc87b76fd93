"""The README's sections that start from texts, images or recordings, by what the folder holds."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from secateurs._extras import optional
from secateurs._runtimes.saving import Saved, Usage
from secateurs._store.folder import PREPROCESSING
from secateurs._store.libraries import (
    CONFIG,
    EMBEDDER_CONFIG,
    MODULES,
    TOKENIZER_CONFIG,
    read_settings,
    search_prompts,
)

_TEXTS = [["One short text."], ["A text.", "Another text, which is longer than the first. " * 3]]

_TOKENIZE = """from transformers import AutoTokenizer

{prompt}tokenizer = AutoTokenizer.from_pretrained(folder)
tokens = tokenizer({arguments}, return_tensors="np")
inputs = {{name: tokens[name]{cast} for name in {inputs}}}"""
_ANSWER = """import numpy as np

in_context = np.array([tokens.sequence_ids(n) for n in range(len(outputs[0]))]) == 1
starts, ends = (np.where(in_context, each, -np.inf) for each in outputs[:2])
span = np.arange(starts.shape[1]) - np.arange(starts.shape[1])[:, None]
scores = np.where((span >= 0) & (span < 30), starts[:, :, None] + ends[:, None, :], -np.inf)
window, first, last = np.unravel_index(scores.argmax(), scores.shape)
offsets = tokens["offset_mapping"][window]
answer = context[offsets[first][0] : offsets[last][1]]"""
_PROCESS = """from transformers import {kind}

processor = {kind}.from_pretrained(folder)
features = processor({arguments}, return_tensors="pt")
inputs = {{name: features[name]{layout}.numpy() for name in {inputs}}}"""
_TRANSFORM = """import numpy as np
from PIL import Image, ImageOps

def pixels(image):
    image = ImageOps.exif_transpose(image).convert({mode!r})
{steps}    scaled = np.atleast_3d(np.asarray(image)) / 255
    return ((scaled - {mean}) / {std}){layout}

inputs = {{{name!r}: np.array([pixels(each) for each in images], np.float32)}}"""
_SENTENCE_TRANSFORMERS = """from sentence_transformers import {kind}

{prompt}model = {kind}(folder, backend="onnx")
{call}"""
_JAVASCRIPT = """import {{ AutoModel, AutoTokenizer }} from "@huggingface/transformers";

const tokenizer = await AutoTokenizer.from_pretrained(folder);
const model = await AutoModel.from_pretrained(folder, {{ subfolder: "", dtype: "fp32" }});
const options = {{ padding: true, truncation: true{length} }};
const outputs = await model(tokenizer({texts}, options));
const vectors = outputs.sentence_embedding.tolist();"""


def sections(folder: Path, saved: Saved) -> list[Usage]:
    """Each puts the model's own preprocessing before the runtime's lines."""
    settings, inputs = read_settings(folder / PREPROCESSING), [*saved.inputs]
    if "input_ids" in inputs and (folder / TOKENIZER_CONFIG).exists():
        return _for_texts(folder, saved, settings)
    is_last = bool(saved.fixed and saved.fixed.has_channels_last)
    if "input_values" in inputs and settings.get("processor") and not saved.fixed:
        return [_for_recordings(saved)]
    if "pixel_values" in inputs and settings.get("processor"):
        layout = ".movedim(1, -1)" * (is_last and len(inputs) == 1)
        code = _PROCESS.format(
            kind="AutoImageProcessor", arguments="images", inputs=inputs, layout=layout
        )
        packages = "transformers", "torchvision"
    elif len(inputs) == 1 and (settings.get("image") or {}).get("crop"):
        code, packages = _transform(settings["image"], inputs[0], is_last), ("numpy", "pillow")
    else:
        return []
    new = optional("PIL.Image").new
    examples = [{"images": [new("RGB", size)] * n} for n, size in ((1, (64, 48)), (2, (300, 500)))]
    words = "With a list of Pillow images as `images`"
    return [_around(saved, Usage(words, code, packages, examples))]


def _around(saved: Saved, before: Usage, after: str = "") -> Usage:
    """Join the lines that make `inputs`, the runtime's own, and those that read `outputs`."""
    run, imports, bodies = saved.usage[0], list[str](), list[str]()
    for code in filter(None, (before.code, run.code, after)):
        head, _, body = (
            code.partition("\n\n") if code.startswith(("import", "from")) else ("", "", code)
        )
        imports, bodies = imports + head.splitlines(), [*bodies, body]
    imports.sort(key=lambda line: (line.startswith("from"), line))
    code = "\n".join([*imports, "", *bodies])
    words, examples = before.words, before.examples
    if size := saved.fixed and saved.fixed.batch_size:
        words += f", of length {size}"
        examples = [{name: x[-1:] * size for name, x in each.items()} for each in examples]
    words += f". The `outputs` are {', '.join(f'`{x}`' for x in saved.outputs)}."
    return Usage(words, code, (*run.packages, *before.packages), examples)


def _for_texts(folder: Path, saved: Saved, settings: dict[str, Any]) -> list[Usage]:
    longest, config = int(settings.get("max_length") or 0), read_settings(folder / CONFIG)
    prompts = settings.get("prompts") or search_prompts(read_settings(folder / EMBEDDER_CONFIG))
    prompt = ""
    if prompts:
        for_documents = f"  # for documents: {prompts[-1]!r}" * (prompts[0] != prompts[-1])
        prompt = f"prompt = {prompts[0]!r}{for_documents}\n"
    pads, embeds = "attention_mask" in saved.inputs, "sentence_embedding" in saved.outputs
    limits = "padding=True, " * pads + "truncation=True" + f", max_length={longest}" * bool(longest)
    if saved.fixed:
        if not saved.fixed.length or "start_logits" in saved.outputs:
            return []
        limits = f'padding="max_length", truncation=True, max_length={saved.fixed.length}'
    words, texts, after = "With a list of `texts`", "texts", ""
    examples: list[dict[str, Any]] = [{"texts": each} for each in _TEXTS[: 1 + pads]]
    if "start_logits" in saved.outputs:
        words, after = "With a `question`, and a `context` of any length", _ANSWER
        texts = "\n    question, context"
        limits = limits.replace("truncation=True", 'truncation="only_second"')
        limits += f", stride={(longest or 512) // 4},\n    return_overflowing_tokens=True"
        limits += ", return_offsets_mapping=True"
        examples = [{"question": "Who?", "context": "A long text. " * n} for n in (1, 200)]
    elif not embeds and len(settings.get("columns") or ()) == 2:
        words, texts = "With a list of `pairs` of texts", "pairs"
        examples = [{"pairs": [(text, text) for text in each["texts"]]} for each in examples]
    elif prompts:
        texts = "[prompt + each for each in texts]"
    if embeds:
        after = f"vectors = outputs[{saved.outputs.index('sentence_embedding')}]"
    cast = '.astype("int32")' * bool(saved.fixed)
    code = _TOKENIZE.format(
        prompt=prompt, arguments=f"{texts}, {limits}", inputs=[*saved.inputs], cast=cast
    )
    usage = [_around(saved, Usage(words, code, ("transformers",), examples), after)]
    if not (config and (folder / "model.onnx").exists()):
        return usage
    packages = "sentence-transformers", "optimum-onnx", "onnxruntime"
    if (folder / MODULES).exists() and "last_hidden_state" in saved.outputs:
        call = f"vectors = model.encode(texts{', prompt=prompt' * bool(prompts)})"
        code = _SENTENCE_TRANSFORMERS.format(kind="SentenceTransformer", prompt=prompt, call=call)
        usage.append(Usage(f"{words}:", code, packages, examples))
    elif texts == "pairs" and len(config.get("id2label", ())) == 1:
        call = "scores = model.predict(pairs)"
        code = _SENTENCE_TRANSFORMERS.format(kind="CrossEncoder", prompt="", call=call)
        usage.append(Usage(f"{words}:", code, packages, examples))
    return usage + [_for_javascript(prompts, longest)] * embeds


def _for_javascript(prompts: list[str] | None, longest: int) -> Usage:
    code = _JAVASCRIPT.format(
        length=f", max_length: {longest}" * bool(longest),
        texts=f"texts.map((each) => {json.dumps(prompts[0])} + each)" if prompts else "texts",
    )
    words = "With the absolute path of these files as `folder`, and an array of `texts`:"
    return Usage(words, code, ("@huggingface/transformers",), language="js")


def _for_recordings(saved: Saved) -> Usage:
    arguments = "audio=recording, sampling_rate=processor.feature_extractor.sampling_rate"
    code = _PROCESS.format(
        kind="AutoProcessor", arguments=arguments, inputs=[*saved.inputs], layout=""
    )
    words = "With a mono `recording`, as an array at the processor's sampling rate"
    examples = [{"recording": np.sin(np.arange(n, dtype=np.float32))} for n in (8000, 30000)]
    after = "text = processor.batch_decode(outputs[0].argmax(-1))[0]"
    return _around(saved, Usage(words, code, ("transformers", "torch"), examples), after)


def _transform(image: dict[str, Any], name: str, has_channels_last: bool) -> str:
    """Write torchvision's steps for Pillow alone, which a server without torch can install."""
    resize, (height, width), steps = image["resize"] or (), (image["crop"] * 2)[:2], []
    if resize:
        size = f"[{resize[0]} * side // min(image.size) for side in image.size]"
        steps.append(f"size = {size if len(resize) == 1 else resize[::-1]}")
        steps.append(f"image = image.resize(size, Image.{image['interpolation'].upper()})")
    steps.append(
        f"left, top = round((image.width - {width}) / 2), round((image.height - {height}) / 2)"
    )
    steps.append(f"image = image.crop((left, top, left + {width}, top + {height}))")
    return _TRANSFORM.format(
        mode={1: "L", 4: "RGBA"}.get(image["channels"], "RGB"),
        steps="".join(f"    {each}\n" for each in steps),
        mean=image["mean"] or 0,
        std=image["std"] or 1,
        name=name,
        layout="" if has_channels_last else ".transpose(2, 0, 1)",
    )
