"""What a generator's folder carries over, how it is judged, and whether its README runs."""

import copy
import io
import json
import re
import shutil
import struct

import gguf
import jiwer
import language_models as lm
import llama_cpp
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import soundfile
import tokenizers
import torch
import transformers
from shared import shared_file
from tokenizers import pre_tokenizers
from typer.testing import CliRunner

import secateurs as sec
from secateurs._cli import app

SHORT = {"new_tokens": 4, "prompt_tokens": 8, "threads": 1}
GGUF, ONNX = sec.Target(runtime="llama.cpp", **SHORT), sec.Target(**SHORT)
ENDS = ["</s>", "<a>", "<b>", "<c>"]
LISTS = [text.replace(" 12", "\n\n1.").replace(" 345", "\n\n2.") for text in lm.texts(12)]
TEMPLATES = {"default": lm.TEMPLATE, "tool_use": "{{ tools | tojson }}{{ bos_token }}"}


def hurry(patch):
    patch.setattr("secateurs._runtimes.generation._FIRST_TOKEN_SECONDS", 0)
    limits = {"turns._SECONDS_EACH_INSTANCE": 0, "turns._LOOP_CALLS": 1}
    limits |= {"timing._PATIENCE_SECONDS": 0, "timing._LEAST_INSTANCES": 2}
    for name, value in limits.items():
        patch.setattr(f"secateurs._runtimes.{name}", value)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    hurry(monkeypatch)


def saved(model, target, folder, tokenizer=None, data=LISTS):
    """The budget is so loose that the weights stay in float."""
    options = {"tokenizer": tokenizer or lm.byte_level_tokenizer(), "progress": False}
    result = sec.shrink(model, data, size_mb=10, target=target, max_examples=16, **options)
    result.save(folder)
    return result


def run_readme(folder, library, monkeypatch, **names):
    (folder / "model.safetensors").unlink(missing_ok=True)
    blocks = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)
    monkeypatch.chdir(folder)
    exec(next(each for each in blocks if library in each), names)
    return names


def opened(file):
    return llama_cpp.Llama(str(file), vocab_only=True, verbose=False)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A chat model whose tokenizer splits digits, which its class in transformers does not."""
    source, small = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("small")
    raw = tokenizers.ByteLevelBPETokenizer()
    raw.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    raw.train_from_iterator(LISTS, 330, special_tokens=["<unk>", "<s>", *ENDS], show_progress=False)
    raw.save(str(source / "tokenizer.json"))
    special = {"bos_token": None, "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(source, **special)
    tokenizer.chat_template = TEMPLATES
    model = lm.decoder()
    model.generation_config.update(eos_token_id=[2, 3, 4, 5], do_sample=True, temperature=0.5)
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch)
        saved(model, GGUF, small, tokenizer)
    return model, tokenizer, raw, small / "model.gguf"


def test_a_gguf_file_splits_text_as_tokenizer_json_does(chat):
    _, tokenizer, raw, file = chat
    text = "the fox\n\n1. runs\n\n2. over"
    assert opened(file).tokenize(text.encode()) == raw.encode(text).ids != tokenizer.encode(text)


def test_a_gguf_file_has_the_special_tokens_the_templates_and_the_sampling(chat):
    model = opened(chat[-1])
    vocabulary = llama_cpp.llama_model_get_vocab(model.model)
    assert [n for n in range(20) if llama_cpp.llama_vocab_is_eog(vocabulary, n)] == [2, 3, 4, 5]
    assert model.token_bos() == 1
    assert model.metadata["tokenizer.chat_template"] == lm.TEMPLATE
    assert model.metadata["tokenizer.chat_template.tool_use"].endswith(TEMPLATES["tool_use"])
    assert float(model.metadata["general.sampling.temp"]) == 0.5
    assert model.metadata["general.sampling.top_k"] == "50"  # which is transformers' default


def rewritten(file, new_file, key, change):
    """A change to None removes the entry."""
    old, new = gguf.GGUFReader(file), gguf.GGUFWriter(new_file, "llama")
    for name, field in [*old.fields.items()][4:]:
        value = change(field.contents()) if name == f"tokenizer.{key}" else field.contents()
        if value is not None:
            new.add_key_value(name, value, *field.types)
    for each in old.tensors:
        new.add_tensor(each.name, each.data, raw_dtype=each.tensor_type)
    new.write_header_to_file()
    new.write_kv_data_to_file()
    new.write_tensors_to_file()
    new.close()
    return new_file


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("ggml.pre", lambda same: same, None),
        ("ggml.pre", lambda _: "gpt-2", "splits"),
        ("ggml.tokens", lambda x: [*x[:20], x[21], x[20], *x[22:]], "2 tokens under wrong ids"),
        ("ggml.token_type", lambda x: [3, 1, *x[2:]], "does not read '<s>' as one token"),
        ("ggml.add_bos_token", lambda _: True, r"adds \['<s>'\] to each text"),
        ("ggml.eot_token_id", lambda _: 40, "not stop at the end token '<a>'; and it stops at"),
        ("chat_template", lambda x: x.replace("</s>", ""), "'default' writes other prompts"),
        ("chat_template.tool_use", lambda _: None, "lacks the chat template 'tool_use'"),
    ],
)
def test_the_same_weights_fail_with_a_broken_tokenizer(key, change, cause, chat, tmp_path):
    model, tokenizer, _, file = chat
    other = rewritten(file, tmp_path / "other.gguf", key, change)
    options = {"tokenizer": tokenizer, "target": GGUF, "progress": False}
    report = sec.audit(model, other, LISTS[:4], **options).to_dict()
    assert report["divergence"] < 1e-4
    assert report["verdict"] == ("fail" if cause else "pass")
    assert not cause or re.search(cause, report["notes"][0])


@pytest.mark.parametrize(
    ("key", "value"),
    [("block_count", 0), ("attention.value_length", 2**31), ("context_length", 0), (None, None)],
)
def test_a_damaged_gguf_file_is_an_error_that_names_it(key, value, chat, tmp_path):
    content = bytearray(chat[-1].read_bytes())
    if key:
        struct.pack_into("<I", content, content.index(key.encode()) + len(key) + 4, value)
    (file := tmp_path / "bad.gguf").write_bytes(content if key else content[:-100])
    with pytest.raises(sec.SecateursError, match=r"bad\.gguf.*damaged"):
        sec.measure([file], None, target=GGUF)


def test_a_model_with_more_end_tokens_than_gguf_holds_is_refused(tmp_path):
    model = lm.decoder()
    model.generation_config.eos_token_id = [*range(2, 9)]
    with pytest.raises(sec.SecateursError, match="does not stop at the end token"):
        saved(model, GGUF, tmp_path)


def test_a_qwen2_with_fewer_heads_runs_in_llama_cpp(tmp_path):
    model = lm.decoder("qwen2", num_attention_heads=2)
    assert saved(model, GGUF, tmp_path).report.to_dict()["divergence"] < 1e-4


def test_the_readme_of_a_gguf_file_chats_through_the_template(chat, tmp_path, monkeypatch):
    _, tokenizer, _, file = chat
    folder = shutil.copytree(file.parent, tmp_path / "copy")
    found = run_readme(folder, "llama_cpp", monkeypatch, prompt="the fox")
    asked = [{"role": "user", "content": "the fox"}]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    assert found["model"].input_ids[: len(ids)].tolist() == ids
    assert "temperature=0.5" in (folder / "README.md").read_text()


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """A cached decoder with a sliding window in one of its blocks, and a soft cap in both."""
    settings = {"sliding_window": 8, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}
    model = lm.decoder("gemma2", **settings)
    model.set_attn_implementation("eager")
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.6)
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch)
        saved(model, ONNX, folder := tmp_path_factory.mktemp("small"))
    return model, folder


def last_logits(folder, ids, mask, steps=0):
    """The last `steps` tokens are read one by one, with the cache."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    inputs = session.get_inputs()[2:]
    past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in inputs}
    ends = range(ids.shape[1] - steps, ids.shape[1] + 1)
    for start, end in zip([0, *ends], ends, strict=False):
        feed = {"input_ids": ids[:, start:end].numpy(), "attention_mask": mask[:, :end].numpy()}
        logits, *present = session.run(None, feed | past)
        past = dict(zip(past, present, strict=True))
    return torch.from_numpy(logits[0, -1])


@pytest.mark.parametrize(("padding", "steps"), [(0, 0), (7, 0), (7, 12)])
def test_left_padding_and_texts_past_the_window_give_the_models_logits(padding, steps, windowed):
    (model, folder), ids = windowed, torch.randint(3, 300, (1, 40))
    mask = (torch.arange(40) >= padding).long()[None]
    expected = model(ids[:, padding:]).logits[0, -1]
    torch.testing.assert_close(last_logits(folder, ids, mask, steps), expected, atol=1e-4, rtol=0)


def test_the_readme_of_a_cached_decoder_chats_through_the_template(windowed, monkeypatch):
    model, folder = windowed
    config = json.loads((folder / "genai_config.json").read_text())
    assert config["model"]["context_length"] == 128
    assert config["search"].items() >= {"do_sample": True, "temperature": 0.6}.items()
    found = run_readme(folder, "genai", monkeypatch, prompt="the fox")
    ids = lm.byte_level_tokenizer().encode("<s>user\nthe fox</s>\n<s>assistant\n")
    assert found["outputs"][: len(ids) + 4].tolist() == ids + lm.torch_greedy(model, ids, 4)


def test_longrope_is_right_up_to_its_original_length_and_refused_past_it(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [2.0] * 8}
    rope |= {"long_factor": [5.0] * 8}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 32, "pad_token_id": 0}
    saved(model := lm.decoder("phi3", **settings), ONNX, tmp_path)
    ids, mask = torch.randint(3, 300, (1, 33)), torch.ones(1, 33, dtype=torch.long)
    found = last_logits(tmp_path, ids[:, :32], mask[:, :32], 2)
    torch.testing.assert_close(found, model(ids[:, :32]).logits[0, -1], atol=1e-4, rtol=0)
    with pytest.raises(Exception, match="out of data bounds"):
        last_logits(tmp_path, ids, mask)


def test_the_readme_of_a_t5_generates(tmp_path, monkeypatch):
    data = [{"input_ids": x, "decoder_input_ids": x} for x in torch.randint(3, 300, (4, 9))]
    saved(model := lm.t5(), ONNX, tmp_path, data=data)
    found = run_readme(tmp_path, "encoder.onnx", monkeypatch, prompt="the quick fox")
    ids = torch.tensor([lm.byte_level_tokenizer().encode("the quick fox")])
    assert found["outputs"][:6] == lm.torch_greedy(model, [0], 6, input_ids=ids)


def command(*arguments):
    short = "--new-tokens", "4", "--prompt-tokens", "8", "--threads", "1", "-q"
    return CliRunner().invoke(app, [*map(str, arguments), *short])


def test_whisper_has_a_word_error_rate_and_its_readme_takes_a_long_recording(tmp_path, monkeypatch):
    source, clips, small = (tmp_path / name for name in ("source", "clips", "small"))
    model, tokenizer = lm.whisper(), copy.deepcopy(lm.byte_level_tokenizer())
    extractor = transformers.WhisperFeatureExtractor(8, hop_length=800, chunk_length=1)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 16000).astype(np.float32)

    def heard(samples):
        features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
        ids = model.generate(features, max_length=64)[0]
        return tokenizer.decode(ids, skip_special_tokens=True).strip()

    words = {tokenizer.encode(f" {word}")[0] for word in lm.WORDS[:12]}
    suppressed = [n for n in range(lm.ROWS) if n not in words]
    model.generation_config.update(suppress_tokens=suppressed, _from_model_config=False)
    model.save_pretrained(source)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(source)
    clips.mkdir()
    soundfile.write(clips / "short.wav", noise, 16000, "FLOAT")
    (clips / "short.txt").write_text(heard(noise) + " more" * 7)  # 63 of its 70 words are heard.
    long = np.concatenate([noise, noise[::-1][:8000]])
    soundfile.write(clips / "long.wav", long, 16000, "FLOAT")
    (clips / "long.txt").write_text("It is too long for one window.")

    data = "--data", clips, "--eval-data", clips
    outcome = command("shrink", f"hf:{source}", *data, "--size-mb", 10, "-o", small)
    assert re.search(r"Word error rate \| +10.00% \| +10.00%", outcome.stdout), outcome.output
    judged = command("audit", f"hf:{source}", small, *data[:2], "--metric", "wer", "--json")
    assert json.loads(judged.stdout)["candidate"]["metric"] == pytest.approx(0.1)
    found = run_readme(small, "soundfile", monkeypatch, recording=clips / "long.wav")
    assert found["transcript"] == f"{heard(long[:16000])} {heard(long[16000:])}"


@pytest.mark.slow
def test_the_readme_of_a_real_whisper_loses_few_words_of_a_long_recording(tmp_path, monkeypatch):
    table = pd.read_parquet(file := shared_file("data/librispeech-calibration.parquet"))[:40]
    clips = [soundfile.read(io.BytesIO(each))[0] for each in table.audio]
    soundfile.write(long := tmp_path / "long.flac", np.concatenate(clips), 16000)
    options = "--data", file, "--max-examples", 8, "--size-mb", 100, "-o", tmp_path / "small"
    assert command("shrink", "hf:openai/whisper-tiny", *options).exit_code == 0
    found = run_readme(tmp_path / "small", "soundfile", monkeypatch, recording=long)["transcript"]
    words = re.sub(r"[^A-Z' ]", "", found.upper().replace("-", " "))
    assert jiwer.wer(" ".join(table.text), words) < 0.1


@pytest.mark.parametrize("flag", ["--subgroup-column", "--label-column", "--max-length"])
def test_an_option_that_cannot_apply_to_a_generator_is_an_error(flag, tmp_path):
    lm.decoder().save_pretrained(tmp_path)
    lm.byte_level_tokenizer().save_pretrained(tmp_path)
    (data := tmp_path / "rows.csv").write_text("text,9\nthe fox,a\n")
    outcome = command("shrink", f"hf:{tmp_path}", "--data", data, flag, "9", "-o", tmp_path / "out")
    assert outcome.exit_code == 1 and f"{flag} does not apply" in outcome.stderr
